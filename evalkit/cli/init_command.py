"""The `init` command, which writes a starter project."""

import os
import re
import shlex
import shutil
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from evalkit._utils.redaction import is_free_of_secrets
from evalkit.cli.output import print_line
from evalkit.storage.paths import find_git_root
from evalkit.suite.scaffold import LABELS_MERGE_ATTRIBUTE, REQUIREMENTS_FILENAME, write_scaffold
from evalkit.tasks.http import Http
from evalkit.tasks.prompt import Prompt

_SHELL_OPERATORS = ("&&", "||", "|", "&", ";", "<", ">", ">>", "2>&1")


def _parse_command_line(
    _context: click.Context, _parameter: click.Parameter, command_line: str | None
) -> list[str] | None:
    """Split an option's value into arguments, and check that its program exists."""
    if command_line is None:
        return None
    try:
        argv = shlex.split(command_line)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None
    if not argv:
        raise click.BadParameter("The command is empty.")
    if operator := next((argument for argument in argv if argument in _SHELL_OPERATORS), None):
        raise click.BadParameter(f"It runs without a shell, so move `{operator}` into a script.")
    if not shutil.which(argv[0]):
        raise click.BadParameter(f"The program {argv[0]!r} was not found, or is not executable.")
    return argv


@click.command("init")
@click.argument(
    "directory", type=click.Path(file_okay=False, path_type=Path), default=".", metavar="[DIR]"
)
@click.option(
    "--prompt",
    "prompt_path",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Your prompt file. The suite refers to it, and does not copy it.",
)
@click.option("--model", metavar="ID", help="The model that your prompt is for.")
@click.option("--function", metavar="MODULE:NAME", help="Your Python app's entry point.")
@click.option(
    "--command",
    metavar="COMMAND",
    callback=_parse_command_line,
    help="The command that runs your app on one case, from the current directory.",
)
@click.option("--http", metavar="URL", help="Your app's endpoint, to POST each case to.")
@click.option(
    "--start-command",
    metavar="COMMAND",
    callback=_parse_command_line,
    help="The command that starts the server for --http, from the current directory.",
)
def init_project(directory: Path, prompt_path: Path | None, **flags: Any) -> None:
    """Write a starter project with CI workflows.

    It contains an empty suite for your --model, --function, --command or --http, or else a worked
    example.
    """
    task_section = _build_task_section(directory, prompt_path, flags)
    scaffold = write_scaffold(directory, task_section)

    contents = "its cases, prompt, baseline and notebooks"
    if task_section:
        contents = "an empty cases file"
    print_line(f"Wrote a suite with {contents} to {_quote_path(directory)}, and")
    for workflow_path in scaffold.workflow_paths:
        print_line(f"  {os.path.relpath(workflow_path)}")
    if not find_git_root(directory.resolve()):
        print_line(
            f"GitHub runs those only if {_quote_path(directory)} becomes the root of a repository."
        )
    for filename in scaffold.skipped_filenames:
        if filename == ".gitattributes":
            print_line(f"Kept your {filename}. It should have the line `{LABELS_MERGE_ATTRIBUTE}`.")
        else:
            print_line(f"Kept your {filename}.")
    _print_next_steps(directory, is_example=not task_section, has_model="model" in task_section)
    if task_section.keys() & {"command", "http"}:
        print_line("\nIn both workflows, add your app's install steps at `INSTALL YOUR APP'S`.")
    if not scaffold.requirement:
        requirements_path = _quote_path(directory / REQUIREMENTS_FILENAME)
        print_line(
            f"\nBefore you push, say where CI installs evalkit from, in {requirements_path}."
        )


def _build_task_section(
    directory: Path, prompt_path: Path | None, flags: dict[str, Any]
) -> dict[str, Any]:
    """Validate the flags without running the user's code, and return the suite file's `task`.

    The result is empty if no flag is set.
    """
    keys = ("function", "command", "http", "start_command", "model")
    section = {key: flags[key] for key in keys if flags[key] is not None}
    if len(section.keys() & {"function", "command", "http"}) > 1:
        raise click.UsageError("Give only one of --function, --command and --http.")
    if "start_command" in section and "http" not in section:
        raise click.UsageError("--start-command needs --http, with the URL of that server.")
    if not is_free_of_secrets(str(section)):
        raise click.UsageError(
            "An option contains a credential, which would be written to the suite file. "
            "Pass it to your app in an environment variable."
        )
    if "function" in section:
        _validate_function_reference(section["function"], directory)
    elif "http" in section:
        Http(section["http"])  # raises for an invalid URL
    elif section.keys() == {"model"}:
        Prompt(section["model"], prompt_path)  # raises for an invalid model id or template
    elif prompt_path and not section:
        raise click.UsageError(
            "--prompt needs --model, such as claude-haiku-5-5, or --function, --command or --http."
        )
    if section.keys() & {"command", "start_command"}:
        section["cwd"] = _format_relative_path(Path.cwd(), directory)
    if prompt_path:
        section["system_file"] = _format_relative_path(prompt_path, directory)
    return section


def _validate_function_reference(reference: str, directory: Path) -> None:
    """Raise a UsageError unless `reference` is MODULE:NAME, with a module that can be found."""
    module_name, _, function_name = reference.partition(":")
    package = re.split(r"[./]", module_name)[0]
    if not (package and function_name):
        raise click.UsageError(f"--function takes MODULE:NAME, not {reference!r}.")
    search_path = [str(directory), str(Path.cwd())]
    if not (PathFinder.find_spec(package, search_path) or find_spec(package)):
        raise click.UsageError(f"There is no module {package} here, in {directory} or installed.")


def _format_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, with forward slashes."""
    return Path(os.path.relpath(path.resolve(), directory.resolve())).as_posix()


def _print_next_steps(directory: Path, is_example: bool, has_model: bool) -> None:
    """Print the commands to try next on the new suite."""
    suite = _quote_path(directory)
    if is_example:
        edited_prompt = _quote_path(directory / "prompt-edited.md")
        print_line("\nNext, with no API key:", bold=True)
        print_line(f"  evalkit check {suite} --report {_quote_path(directory / 'reports')}")
        print_line(f"  evalkit check {suite} --prompt {edited_prompt} --blame  # a bad edit")
        print_line(f"  jupyter lab {suite}  # needs evalkit's [lab] extra")
        return
    print_line("\nNext:", bold=True)
    print_line(f'  evalkit add {suite} --input "..." --expected "..."  # for each case')
    if has_model:
        print_line(f"  evalkit generate {suite}  # or have a model write cases, for you to review")
    print_line(f"  evalkit run {suite}")
    print_line(f"  evalkit accept {suite}  # records the baseline, which you commit")


def _quote_path(path: Path) -> str:
    """Quote a path for a shell command."""
    return shlex.quote(str(path))
