"""Attachments in a request: provider limits, token estimates and deferred Base64 encoding."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from evalkit.cases.attachment import Attachment, inspect_unnamed_file
from evalkit.errors import DataError

_PIXELS_PER_TOKEN = 750
_MAX_IMAGE_TOKENS = 4784  # Claude scales a larger image down to this
_MAX_PAGE_TEXT_TOKENS = 3000  # excludes the image of the page, which is also billed
_GPT_4O_MINI_TOKEN_MULTIPLIER = 20  # it counts more tokens, so an image costs as much as on gpt-4o
_LONG_CONTEXT_TOKENS = 1_000_000


class MediaLimits(NamedTuple):
    """A provider's limits on the attachments of one request. None means no limit.

    Attributes:
        image_mb: Maximum size of one image, in MB of Base64.
        request_mb: Maximum total size of the attachments, in MB of Base64.
        max_side_px: Maximum width and height of an image, in pixels.
        many_images: An image count, and the maximum width and height in pixels that applies to a
            request with more images than that.
        max_pages: Maximum number of PDF pages and images, combined.
        short_context_pages: The same maximum for a model whose context window is known to be
            under 1M tokens.
        accepts_encrypted: Whether a PDF may be encrypted, even with an empty password.
    """

    image_mb: int = 20
    request_mb: int = 50
    max_side_px: int | None = None
    many_images: tuple[int, int] | None = None
    max_pages: int | None = None
    short_context_pages: int | None = None
    accepts_encrypted: bool = True

    def iter_violations(self, files: Sequence[Attachment], model_name: str) -> Iterator[str]:
        """Yield a description of each limit that `files` exceed in a request to the model."""
        max_side_px, condition = self.max_side_px, ""
        if self.many_images and sum(file.is_image for file in files) > self.many_images[0]:
            max_side_px = self.many_images[1]
            condition = f" in a request with more than {self.many_images[0]} images"
        for file in files:
            if file.is_image and (size_mb := _sum_base64_mb([file])) > self.image_mb:
                yield f"{file.name} is {size_mb:.1f} MB in base64, and the limit is {self.image_mb}"
            if max_side_px and (side_px := max(file.dimensions)) > max_side_px:
                yield f"{file.name} has a side of {side_px} pixels, over {max_side_px}{condition}"
            if file.is_encrypted and not self.accepts_encrypted:
                yield f"{file.name} is encrypted. Save a copy without encryption"
        if (size_mb := _sum_base64_mb(files)) > self.request_mb:
            yield f"the files are {size_mb:.1f} MB in base64, and the limit is {self.request_mb}"
        page_count = sum(file.page_count or 1 for file in files)
        max_pages = self.short_context_pages
        # Loading the model data is slow, so it is skipped if the lower limit is met.
        if not max_pages or (page_count > max_pages and not _has_short_context(model_name)):
            max_pages = self.max_pages
        if max_pages and page_count > max_pages:
            yield f"there are {page_count:,} pages and images, and the limit is {max_pages}"


def _sum_base64_mb(files: Sequence[Attachment]) -> float:
    return sum(file.size for file in files) * 4 / 3 / 1e6


def _has_short_context(model_name: str) -> bool:
    """Return whether genai-prices lists the model with a context window under 1M tokens."""
    from genai_prices.data_snapshot import get_snapshot

    for provider_id in ("anthropic", "aws", "google"):  # each has its own form of model ids
        with suppress(LookupError):
            _, model = get_snapshot().find_provider_model(model_name, None, provider_id, None)
            return (model.context_window or _LONG_CONTEXT_TOKENS) < _LONG_CONTEXT_TOKENS
    return False


def estimate_media_tokens(files: Sequence[Attachment], model: str, *, at_most: bool) -> int:
    """Estimate the input tokens of attachments.

    Args:
        files: The attachments of one request.
        model: Name of the model that receives them.
        at_most: Return an upper bound instead of the likely count. The bound assumes that the
            server does not scale images down, because some do not.
    """
    token_count = 0
    for file in files:
        if file.is_image:
            unscaled_tokens = file.dimensions[0] * file.dimensions[1] // _PIXELS_PER_TOKEN
            token_count += (max if at_most else min)(unscaled_tokens, _MAX_IMAGE_TOKENS)
        else:
            page_tokens = _MAX_PAGE_TEXT_TOKENS + (_MAX_IMAGE_TOKENS if at_most else 0)
            token_count += file.page_count * page_tokens
    return token_count * (_GPT_4O_MINI_TOKEN_MULTIPLIER if "gpt-4o-mini" in model else 1)


class AttachmentPlaceholder(str):
    """A placeholder for an attachment's Base64 text in a request body.

    Its string value contains the file's digest, so the cache key covers the file's contents
    without reading them. `inline_attachments` replaces it just before the request is sent.

    Attributes:
        file: The attachment.
        is_url: Whether the replacement is a `data:` URL instead of plain Base64.
    """

    file: Attachment
    is_url: bool

    @classmethod
    def from_attachment(cls, file: Attachment, *, is_url: bool = False) -> "AttachmentPlaceholder":
        """Create the placeholder for `file`."""
        placeholder = cls(f"attachment {file.digest}")
        placeholder.file, placeholder.is_url = file, is_url
        return placeholder


def inline_attachments(data: Any) -> Any:
    """Return a copy of JSON `data` with each placeholder replaced by its file's contents."""
    if isinstance(data, AttachmentPlaceholder):
        return data.file.data_url if data.is_url else data.file.base64
    if isinstance(data, dict):
        return {key: inline_attachments(value) for key, value in data.items()}
    return list(map(inline_attachments, data)) if isinstance(data, list) else data


def decode_attachment(payload: str) -> Attachment | None:
    """Return the metadata of the file in a placeholder, a `data:` URL or Base64 text.

    Returns None if `payload` does not contain a readable image or PDF.
    """
    if isinstance(payload, AttachmentPlaceholder):
        return payload.file
    try:
        return inspect_unnamed_file(base64.b64decode(payload.rpartition(",")[2]))
    except (ValueError, DataError):
        return None
