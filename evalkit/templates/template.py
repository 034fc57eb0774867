"""Jinja templates over a case's columns. Case text is inserted as a value and never evaluated."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from evalkit.cases.attachment import Attachment
from evalkit.errors import ConfigError, format_suggestion
from evalkit.templates.includes import RAW_BLOCK_REGEX, IncludeLoader, strip_includes

# Matches placeholders of other template syntaxes, such as {input}, ${input} and %(input)s. The
# first line consumes text to ignore: Jinja tags, LaTeX's \boxed{answer}, and the /{id} of a URL.
_NON_JINJA_PLACEHOLDER_PATTERN = re.compile(
    rf"""{RAW_BLOCK_REGEX} | \{{\{{.*?\}}\}} | \{{%.*?%\}} | \\[a-zA-Z]+(?:\{{\w+\}})+ | /\{{id\}}
    | [$%\#]?\{{[ ]*(?P<braced>\w+) (?:\.\w+|\[\w+\])* (?:![rsa])? (?::[<>^.,][\w.,%]*)? [ ]*\}}
    | %\((?P<percent>\w+)\)[sdfr]""",
    re.DOTALL | re.VERBOSE,
)


class _Placeholder(NamedTuple):
    """A placeholder in a syntax other than Jinja's, with its text as written and its location."""

    name: str
    text: str
    location: str


class Template:
    """A prompt or a rubric, with its includes expanded and its syntax validated.

    The constructor raises ConfigError for invalid syntax or a file that cannot be included.

    Attributes:
        source: The text as written.
        label: Name of the template in error messages, such as "The rubric".
        expanded_source: The text with its includes expanded.
        files: The text of each included file, by name.
        variable_names: The variables that the template uses.
    """

    def __init__(self, source: str, label: str, includes: IncludeLoader | None = None) -> None:
        self.source, self.label = source, label
        self.expanded_source, self.files = (
            includes.expand(source, label) if includes else (source, {})
        )
        self._texts_by_label = {label: source, **self.files}
        if self.files:  # parse each file separately first, so that an error names its file and line
            for text_label, text in self._texts_by_label.items():
                _find_variables(strip_includes(text), text_label)
        self.variable_names = _find_variables(self.expanded_source, label)
        self._is_literal = _is_literal(self.expanded_source)

    @property
    def columns(self) -> set[str]:
        """The columns that the template uses, in lower case, as column headers are loaded."""
        return {name.lower() for name in self.variable_names}

    def validate_columns(self, columns: Collection[str]) -> None:
        """Raise ConfigError if a variable is not in `columns`, or a non-Jinja placeholder is."""
        for name in sorted(self.variable_names):
            if name not in columns and name.lower() not in columns:
                raise ConfigError(
                    f"{self.label} uses {name!r}, which is not a column of the cases. "
                    + format_suggestion(name, columns)
                )
        for name, text, location in self._non_jinja_placeholders:
            if name in columns or name.lower() in columns:
                raise ConfigError(
                    f"{location}: {text} would reach the model as it is. Write {{{{ {name} }}}} "
                    f"for the column, or {{% raw %}}{text}{{% endraw %}} for the text."
                )

    @cached_property
    def _non_jinja_placeholders(self) -> list[_Placeholder]:
        texts = self._texts_by_label.items()
        return [match for label, text in texts for match in _iter_placeholders(text, label)]

    def render(self, values: Mapping[str, Any]) -> str:
        """Render the template with a case's `values`. None or a missing value renders as ""."""
        if self._is_literal:
            return self.expanded_source
        from evalkit.templates.sandbox import compile_template

        template, columns = compile_template(self.expanded_source)
        inputs = {key: values.get(name, values.get(name.lower())) for key, name in columns.items()}
        return template.render({key: _to_template_value(value) for key, value in inputs.items()})


class _AttachmentName(str):
    """An attachment in a template. It renders as the file name, since paths vary by machine."""

    name: str
    media_type: str


def _to_template_value(value: Any) -> Any:
    if isinstance(value, Attachment):
        file_name = _AttachmentName(value.name)
        file_name.name, file_name.media_type = value.name, value.media_type
        return file_name
    if isinstance(value, list) and any(isinstance(item, Attachment) for item in value):
        return list(map(_to_template_value, value))
    return "" if value is None else value


def _is_literal(source: str) -> bool:
    return "{{" not in source and "{%" not in source


def _find_variables(source: str, label: str) -> frozenset[str]:
    """Return the variable names in `source`, raising ConfigError if its syntax is invalid."""
    if _is_literal(source):
        return frozenset()
    from jinja2 import TemplateSyntaxError

    from evalkit.templates.sandbox import compile_template

    try:
        return frozenset(compile_template(source)[1].values())
    except TemplateSyntaxError as error:
        raise ConfigError(
            f"{label}, line {error.lineno}: {str(error.message).rstrip('.')}. "
            "To keep braces as text, put them between {% raw %} and {% endraw %}."
        ) from None


def _iter_placeholders(text: str, label: str) -> Iterator[_Placeholder]:
    """Yield each placeholder in `text` that has a syntax other than Jinja's."""
    line_number, offset = 1, 0
    for match in _NON_JINJA_PLACEHOLDER_PATTERN.finditer(text):
        if name := match["braced"] or match["percent"]:
            line_number += text.count("\n", offset, match.start())
            offset = match.start()
            yield _Placeholder(name, match[0], f"{label}, line {line_number}")
