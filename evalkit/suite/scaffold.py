"""The files that `evalkit init` writes: the example or an empty suite, and CI workflows."""

import json
import os
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from evalkit._utils.files import get_bundled_path, to_safe_file_stem
from evalkit._utils.text import format_list
from evalkit.errors import DataError
from evalkit.scorers.embeddings import DEFAULT_MODEL_REVISION
from evalkit.storage.paths import find_git_root

REQUIREMENTS_FILENAME = "requirements-evalkit.txt"
LABELS_MERGE_ATTRIBUTE = "*.labels.jsonl merge=union"

_DISTRIBUTION_NAME = "evalkit-prompts"
_DISTRIBUTION_WITH_EXTRAS = f"{_DISTRIBUTION_NAME}[openai]"  # so that any provider works in CI
_EXAMPLE_DIRECTORY = "datasets/support-triage"
_EXAMPLE_PATH_REPLACEMENTS = {  # applied in order
    f"../{_EXAMPLE_DIRECTORY}": "..",
    f"{_EXAMPLE_DIRECTORY}/": "",
    _EXAMPLE_DIRECTORY: ".",
}
_WORKFLOW_TYPES = ("gate", "nightly")
_OPTIONAL_FILENAMES = ("README.md", ".gitattributes", ".gitignore")  # skipped if they exist
_REQUIREMENTS_HEADER = """\
# What the workflows install: evalkit, and whatever your task and scorers import. For this
# repository's own package, add `-e .`. Never put a token here: a private git URL gets one from
# the secret EVALKIT_GIT_TOKEN.
"""
_SUITE_TEMPLATE = """\
cases: cases.jsonl
task:
{task}scorers:
  - exact  # against each case's `expected`. For prose, try `contains`, or `judge: A rubric.`
"""


@dataclass(frozen=True)
class ScaffoldResult:
    """What `write_scaffold` wrote.

    Attributes:
        workflow_paths: The GitHub workflow files.
        skipped_filenames: Optional files that were not written because they already exist.
        requirement: The pip requirement with which the workflows install evalkit, or None if the
            user must fill it in.
    """

    workflow_paths: list[Path]
    skipped_filenames: list[str]
    requirement: str | None


def write_scaffold(directory: Path, task_section: dict[str, Any] | None = None) -> ScaffoldResult:
    """Write a starter project. Either all files are written or none, and none is overwritten.

    Args:
        directory: Directory of the new suite. The workflows go to the root of its repository.
        task_section: The `task` of a new suite with no cases. Default: write the example suite.

    Raises:
        DataError: A required file already exists, or a file cannot be written.
    """
    directory = directory.resolve()
    requirement = _find_evalkit_requirement()
    files = _build_empty_suite_files(task_section) if task_section else _read_example_files()
    files |= _build_project_files(requirement)

    existing_names = [name for name in files if os.path.lexists(directory / name)]
    if conflicts := [name for name in existing_names if name not in _OPTIONAL_FILENAMES]:
        raise DataError(
            f"{directory} already has {format_list(conflicts)}, so nothing was written. "
            "Give a new directory, as in `evalkit init evals`."
        )
    new_files = {directory / name: files[name] for name in files if name not in existing_names}
    workflow_files = _render_workflows(directory, task_section or {})
    _create_files(new_files | workflow_files)
    return ScaffoldResult(list(workflow_files), existing_names, requirement)


def _find_evalkit_requirement() -> str | None:
    """Return a pip requirement for the installed commit of evalkit, without any credentials.

    It is None unless evalkit was installed from a git server, as recorded under PEP 610.
    """
    try:
        origin = json.loads(distribution(_DISTRIBUTION_NAME).read_text("direct_url.json") or "{}")
    except PackageNotFoundError:
        return None
    url = urlsplit(origin.get("url", ""))
    vcs_info = origin.get("vcs_info", {})
    if vcs_info.get("vcs") != "git" or url.scheme == "file":  # CI cannot read this machine's disk
        return None
    user = "git@" if url.scheme == "ssh" and url.username == "git" else ""
    host = url.netloc.rpartition("@")[2]
    repository_url = f"{url.scheme}://{user}{host}{url.path}"
    fragment = f"#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else ""
    return f"{_DISTRIBUTION_WITH_EXTRAS} @ git+{repository_url}@{vcs_info['commit_id']}{fragment}"


def _build_empty_suite_files(task_section: dict[str, Any]) -> dict[str, bytes]:
    """Return a suite file for `task_section` and an empty cases file, by filename."""
    # The style None writes each innermost collection on one line, which suits only an argv list.
    flow_style = None if "cwd" in task_section else False
    task_yaml = yaml.safe_dump(
        task_section, allow_unicode=True, sort_keys=False, default_flow_style=flow_style
    )
    suite_yaml = _SUITE_TEMPLATE.format(task=textwrap.indent(task_yaml, "  "))
    return {"suite.yaml": suite_yaml.encode(), "cases.jsonl": b""}


def _read_example_files() -> dict[str, bytes]:
    """Return the bundled example suites and notebooks, by relative destination path.

    The main example moves to the top of the project, so references to its path are rewritten.
    """
    files = {}
    for source_directory in (_EXAMPLE_DIRECTORY, "datasets/support-replies", "notebooks"):
        prefix = "" if source_directory == _EXAMPLE_DIRECTORY else f"{source_directory}/"
        for path in sorted(get_bundled_path(source_directory).glob("[!.]*.*")):
            content = path.read_bytes()
            if path.suffix == ".ipynb" or path.name == "README.md":
                for old_path, new_path in _EXAMPLE_PATH_REPLACEMENTS.items():
                    content = content.replace(old_path.encode(), new_path.encode())
            files[prefix + path.name] = content
    return files


def _build_project_files(requirement: str | None) -> dict[str, bytes]:
    """Return the requirements file, `.gitattributes` and `.gitignore`, by filename."""
    if requirement is None:
        example = f"{_DISTRIBUTION_WITH_EXTRAS} @ git+https://HOST/OWNER/evalkit@COMMIT"
        requirement = f"# SET THIS ONCE, without the #:\n# {example}"
    return {
        REQUIREMENTS_FILENAME: f"{_REQUIREMENTS_HEADER}{requirement}\n".encode(),
        ".gitattributes": f"{LABELS_MERGE_ATTRIBUTE}\n".encode(),
        ".gitignore": b"__pycache__/\n.ipynb_checkpoints/\n/reports/\n",
    }


def _render_workflows(suite_directory: Path, task_section: dict[str, Any]) -> dict[Path, bytes]:
    """Return the GitHub workflows for a suite, by their paths under the repository's root."""
    repository_root = find_git_root(suite_directory) or suite_directory
    path_parts = suite_directory.relative_to(repository_root).parts
    relative_path = "/".join([".", *path_parts])
    if "${{" in relative_path:
        raise DataError(
            f"{suite_directory}: a workflow would read ${{{{ in this path as an expression."
        )
    workflow_directory = repository_root / ".github" / "workflows"
    name = _find_unused_workflow_name(
        workflow_directory, to_safe_file_stem("-".join(["evalkit", *path_parts]))
    )
    environment = Environment(
        loader=PackageLoader("evalkit.suite", "workflows"),
        variable_start_string="<<",  # GitHub's own expressions use Jinja's default braces
        variable_end_string=">>",
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    variables = {
        "name": name,
        "suite": json.dumps(relative_path, ensure_ascii=False),
        "requirements": REQUIREMENTS_FILENAME,
        "revision": DEFAULT_MODEL_REVISION[:12],
        "task": task_section,
    }
    files = {}
    for workflow_type in _WORKFLOW_TYPES:
        text = environment.get_template(f"{workflow_type}.yml").render(variables)
        files[workflow_directory / f"{name}-{workflow_type}.yml"] = text.encode()
    return files


def _find_unused_workflow_name(workflow_directory: Path, stem: str) -> str:
    """Return `stem`, or else `stem-2` and so on, if another suite's workflows use that name."""
    name = stem
    suffixes = count(2)
    while any(
        os.path.lexists(workflow_directory / f"{name}-{workflow_type}.yml")
        for workflow_type in _WORKFLOW_TYPES
    ):
        name = f"{stem}-{next(suffixes)}"
    return name


def _create_files(files: dict[Path, bytes]) -> None:
    """Create new files and their directories. On failure, remove them all and raise DataError."""
    created_paths: list[Path] = []
    try:
        for path, content in files.items():
            for parent in reversed(path.parents):
                if not parent.is_dir():
                    parent.mkdir()
                    created_paths.append(parent)
            with path.open("xb") as file:
                created_paths.append(path)
                file.write(content)
    except OSError as error:
        for created_path in reversed(created_paths):
            with suppress(OSError):
                if created_path.is_dir():
                    created_path.rmdir()
                else:
                    created_path.unlink()
        failed_path = error.filename or path
        raise DataError(f"{failed_path}: {error.strerror}, so nothing was written.") from error
