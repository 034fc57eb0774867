"""Generate the command reference in docs/cli.md, and docs/suite.schema.json, from the code."""

import inspect
import json
from pathlib import Path

import click

from evalkit.cli import cli
from evalkit.suite.schema import build_json_schema

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
MARKER = "<!-- The rest of this page is written by scripts/generate_reference.py. -->"
# A command that shares at least this many options with `run` refers to that section for them.
MIN_SHARED_OPTIONS = 4


def render_command_section(command, run_command):
    """Return the Markdown section of one command: its usage, help text and options."""
    context = click.Context(command, info_name=command.name)
    arguments = [piece for piece in command.collect_usage_pieces(context) if piece != "[OPTIONS]"]
    usage = " ".join(["evalkit", command.name, *arguments])
    help_text = click.wrap_text(inspect.cleandoc(command.help), 100, preserve_paragraphs=True)
    paragraphs = [f"## {command.name}", f"`{usage}`", help_text]

    options = [option for option in command.params if isinstance(option, click.Option)]
    # --dry-run means something different for each command.
    run_flags = [option.opts for option in run_command.params if option.name != "dry_run"]
    shared_options = [option for option in options if option.opts in run_flags]
    if command is not run_command and len(shared_options) >= MIN_SHARED_OPTIONS:
        shared_flags = ", ".join(f"`{option.opts[0]}`" for option in shared_options)
        paragraphs.append(f"As for `run`: {shared_flags}.")
        options = [option for option in options if option not in shared_options]
    if options:
        paragraphs.append(render_options_table(options, context))
    return "\n\n".join(paragraphs) + "\n"


def render_options_table(options, context):
    """Return a Markdown table of the flags and help text of each option."""
    lines = ["| option | |", "|---|---|"]
    for option in options:
        flags, help_text = option.get_help_record(context)
        escaped_flags = flags.replace("|", r"\|")
        lines.append(f"| `{escaped_flags}` | {help_text} |")
    return "\n".join(lines)


def generate_pages():
    """Return the up-to-date text of each generated file, by path."""
    context = click.Context(cli)
    commands = {name: cli.get_command(context, name) for name in cli.list_commands(context)}
    sections = [render_command_section(command, commands["run"]) for command in commands.values()]
    cli_page = DOCS_DIRECTORY / "cli.md"
    introduction = cli_page.read_text(encoding="utf-8").partition(MARKER)[0]
    return {
        cli_page: f"{introduction}{MARKER}\n\n" + "\n".join(sections),
        DOCS_DIRECTORY / "suite.schema.json": json.dumps(build_json_schema(), indent=2) + "\n",
    }


if __name__ == "__main__":
    for path, text in generate_pages().items():
        path.write_text(text, encoding="utf-8")
