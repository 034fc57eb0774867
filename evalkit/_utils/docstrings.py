"""Documentation of keyword options that several functions share."""

import inspect
import re
from collections.abc import Callable, Collection
from typing import TypeVar

DocumentedT = TypeVar("DocumentedT", bound=Callable[..., object])

_ATTRIBUTE_ENTRY = re.compile(r"^    (\w+): .*(?:\n        .*)*", re.MULTILINE)
_SECTIONS_AFTER_ARGS = re.compile(r"\n\n(?=(?:Returns|Raises|Examples):\n)|\Z")


def document_options(
    *option_types: type, unsupported: Collection[str] = ()
) -> Callable[[DocumentedT], DocumentedT]:
    """Create a decorator that adds a "Keyword Args" section to a docstring.

    `help()` and Shift+Tab show only the docstring, not the TypedDict behind `**options`.

    Args:
        *option_types: TypedDicts that describe their keys in an "Attributes" section.
        unsupported: Keys that the decorated function rejects. They are listed by name only.

    Returns:
        A decorator that modifies the `__doc__` of a function or class, and returns that object.
    """
    entries = [
        match[0]
        for option_type in option_types
        for match in _ATTRIBUTE_ENTRY.finditer(inspect.getdoc(option_type) or "")
        if match[1] not in unsupported
    ]
    section = "\n".join(["Keyword Args:", *entries])
    if unsupported:
        section += f"\n\nUnsupported options: {', '.join(sorted(unsupported))}."

    def add_section(documented: DocumentedT) -> DocumentedT:
        docstring = inspect.getdoc(documented) or ""
        head, *tail = _SECTIONS_AFTER_ARGS.split(docstring, maxsplit=1)
        documented.__doc__ = "\n\n".join([head, section, *tail]).rstrip()
        return documented

    return add_section
