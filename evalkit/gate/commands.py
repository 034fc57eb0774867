"""Formatting of the commands that a check recommends, for a shell or for Python."""

import os
import re
import shlex
from pathlib import Path

# Matches a command or an option between backticks, and captures it without them. A quoted shell
# argument can contain any character, including a backtick.
COMMAND_PATTERN = re.compile(
    r"""`((?:evalkit |--)(?:[^`'"]|'[^']*'|"[^"`]*")+|suite\.\w+\([^`]*\))`(?=[.,:;]?(?: |$))"""
)


def format_suite_argument(suite_file: Path | None) -> str | None:
    """Return the suite's relative path, quoted for a shell, or None if the suite has no file."""
    if suite_file is None:
        return None
    path = suite_file.parent if suite_file.stem == "suite" else suite_file
    return shlex.quote(Path(os.path.relpath(path)).as_posix())


def format_command(name: str, suite_argument: str | None, **options: str | bool) -> str:
    """Format a command between backticks, as a method call if `suite_argument` is None.

    Args:
        name: Name of the command, such as "accept".
        suite_argument: The result of `format_suite_argument`.
        **options: The command's options. True is a flag, and False is omitted.
    """
    options = {option: value for option, value in options.items() if value}
    if suite_argument is None:
        keywords = ", ".join(f"{option}={value!r}" for option, value in options.items())
        return f"`suite.{name}({keywords})`"
    flags = [
        f"--{option}" if value is True else f'--{option} "{value}"'
        for option, value in options.items()
    ]
    return f"`{' '.join(['evalkit', name, suite_argument, *flags])}`"
