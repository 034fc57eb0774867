"""Conversion of a case for display: its cells to text, and its attachments to previews."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from evalkit._utils.text import to_text
from evalkit.cases.attachment import ATTACHMENTS_COLUMN, get_attachment_references
from evalkit.cases.previews import Preview, build_preview


def format_case_cells(case: Mapping[str, Any]) -> dict[str, str]:
    """Return a case's cells as text, omitting None values and the list of its attachments."""
    cells = {name: to_text(value) for name, value in case.items() if value is not None}
    if get_attachment_references(case):
        del cells[ATTACHMENTS_COLUMN]
    return cells


def create_preview_loader(base_directory: str, max_side_px: int) -> Callable[[str], Preview]:
    """Create a function that builds the preview of an attachment reference.

    Recent previews are cached, because a widget redraws on every keystroke and resizing is slow.

    Args:
        base_directory: Directory that attachment paths are relative to.
        max_side_px: Maximum width and height of a thumbnail.
    """

    @lru_cache(maxsize=32)
    def load_preview(reference: str) -> Preview:
        return build_preview(reference, base_directory, max_side_px)

    return load_preview
