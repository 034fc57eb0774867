"""Captions and thumbnails of attachments, for reports and widgets."""

import base64
import io
from pathlib import Path
from typing import NamedTuple

from evalkit._utils.text import format_count, sanitize_text
from evalkit.cases.attachment import Attachment, load_attachment, strip_attachment_digest
from evalkit.errors import DataError


class Preview(NamedTuple):
    """An attachment's caption, and its thumbnail as a Base64 JPEG, or "" if it has none."""

    caption: str
    jpeg: str = ""


def build_preview(reference: str, suite_directory: str | Path, max_side_px: int) -> Preview:
    """Build the preview of a `path#digest` reference, relative to `suite_directory`.

    A thumbnail is at most `max_side_px` pixels wide and high.
    A PDF has only a caption. So does a file that is missing or no longer matches the digest.
    """
    name = sanitize_text(strip_attachment_digest(reference))
    try:
        attachment = load_attachment(reference, suite_directory)
        if attachment.is_image:
            return Preview(name, _encode_thumbnail(attachment, max_side_px))
    except (DataError, OSError):
        return Preview(f"{name} (not shown: it is missing or damaged, or has changed since)")
    return Preview(f"{name} ({format_count(attachment.page_count, 'page')})")


def _encode_thumbnail(attachment: Attachment, max_side_px: int) -> str:
    """Return a Base64 JPEG thumbnail, with the EXIF rotation applied, on a white background."""
    from PIL import Image, ImageOps

    with Image.open(io.BytesIO(attachment.data)) as image:
        image.thumbnail((max_side_px, max_side_px))
        thumbnail = ImageOps.exif_transpose(image).convert("RGBA")
    background = Image.new("RGB", thumbnail.size, "white")
    background.paste(thumbnail, mask=thumbnail)
    buffer = io.BytesIO()
    background.save(buffer, "JPEG", quality=75)
    return base64.b64encode(buffer.getvalue()).decode()
