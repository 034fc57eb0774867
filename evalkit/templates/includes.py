"""Expansion of `{% include "policy.md" %}`, which inlines each file before rendering.

The expanded template is self-contained, so it can be fingerprinted, stored and displayed without
the files.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath

from evalkit.errors import ConfigError, DataError

RAW_BLOCK_REGEX = r"\{%[-+]?\s*raw\s*[-+]?%\}.*?\{%[-+]?\s*endraw\s*[-+]?%\}"
_INCLUDE_TAG = re.compile(
    rf"""{RAW_BLOCK_REGEX}
    | (?: (?<!\s)\s*+\{{%- | \{{%\+? ) \s*include\s+ (?P<quote>["'])(?P<name>[^"'\n]+)(?P=quote)
      (?P<optional>\s+ignore\s+missing)? (?:\s+with\s+context)? \s* (?: -%\}}\s* | \+?%\}} )""",
    re.DOTALL | re.VERBOSE,
)
_MAX_EXPANDED_CHARACTERS = 10_000_000


def strip_includes(text: str) -> str:
    """Remove the include tags from `text`, preserving line numbers."""
    return _INCLUDE_TAG.sub(lambda tag: "\n" * tag[0].count("\n") if tag["name"] else tag[0], text)


class IncludeLoader:
    """A loader of included files, which reads each file at most once.

    Args:
        directory: The directory that include names are relative to.
        reader: Function that returns a file's text.
        texts: Contents by include name, which are used instead of the files on disk.
    """

    def __init__(
        self, directory: Path, reader: Callable[[Path], str], texts: Mapping[str, str] | None = None
    ) -> None:
        self._directory, self._read_text, self._texts = directory, reader, dict(texts or {})

    def expand(
        self, source: str, label: str, include_stack: tuple[str, ...] = ()
    ) -> tuple[str, dict[str, str]]:
        """Replace the include tags in `source` with the files' contents, recursively.

        Args:
            source: The template text.
            label: Name of `source` in error messages.
            include_stack: Names of the files that are being expanded, to detect cycles.

        Returns:
            The expanded text, and the unexpanded text of each included file by name.

        Raises:
            ConfigError: A file is missing, unreadable, not allowed or includes itself, or the
                expanded text is too long.
        """
        files: dict[str, str] = {}

        def expand_tag(tag: re.Match[str]) -> str:
            if (name := tag["name"]) is None:  # a raw block
                return tag[0]
            line_number = source.count("\n", 0, tag.start("name")) + 1
            location = f"{label}, line {line_number}"
            if name in include_stack:
                raise ConfigError(f"{location}: {name} includes itself.")
            if (text := self._load_text(name, location, bool(tag["optional"]))) is None:
                return ""
            expanded_text, nested_files = self.expand(text, name, (*include_stack, name))
            files.update({name: text, **nested_files})
            return expanded_text

        expanded = _INCLUDE_TAG.sub(expand_tag, source) if "include" in source else source
        if files and len(expanded) > _MAX_EXPANDED_CHARACTERS:
            raise ConfigError(f"{label} expands to over {_MAX_EXPANDED_CHARACTERS:,} characters.")
        return expanded, files

    def _load_text(self, name: str, location: str, is_optional: bool) -> str | None:
        """Return the text of an included file, or None if it is optional and missing."""
        # A prompt may come from a model or a pull request, so it must not be able to read .env.
        parts = PurePosixPath(name.replace("\\", "/")).parts
        if PureWindowsPath(name).anchor or any(part.startswith(".") for part in parts):
            raise ConfigError(
                f"{location}: {name} cannot be included. A file must be in the prompt's directory "
                "or a subdirectory, and not hidden."
            )
        if name not in self._texts:
            if not (path := self._directory / name).is_file():
                if is_optional:
                    return None
                raise ConfigError(f"{location}: there is no file {path} to include.")
            try:
                self._texts[name] = self._read_text(path)
            except DataError as error:
                raise ConfigError(f"{location}: {error}") from None
        return self._texts[name]
