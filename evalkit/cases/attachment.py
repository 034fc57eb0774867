"""Images and PDFs that cases refer to.

A loaded case lists each file as a reference, `path#digest`. A hash of the case therefore covers the
file's contents, and storing the case does not copy them. The bytes stay on disk until needed.
"""

import base64
import hashlib
import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalkit.errors import DataError

ATTACHMENTS_COLUMN = "attachments"
_REFERENCE_PATTERN = re.compile(r"(.+)#([0-9a-f]{12})", re.DOTALL)
_IMAGE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_MAX_ATTACHMENT_BYTES = 100_000_000
_MAX_PDF_HEADER_OFFSET_BYTES = 1024  # PDF readers accept this much data before the header


@dataclass(frozen=True)
class Attachment:
    """An image or a PDF of a case, as tasks and scorers receive it.

    It is path-like, so it can be passed to `open` or `PIL.Image.open`. Use `Attachment.read` to
    create one from a file.

    Attributes:
        path: Absolute path of the file.
        media_type: MIME type, such as "image/png", detected from the contents and not the suffix.
        size: Size of the file in bytes.
        digest: First 12 hexadecimal digits of the SHA-256 hash of the contents.
        dimensions: Width and height of an image in pixels, or (0, 0) for a PDF.
        page_count: Number of pages of a PDF, or 0 for an image.
        is_encrypted: True for a PDF that is encrypted with an empty user password.
    """

    path: Path
    media_type: str
    size: int = field(repr=False)
    digest: str = field(repr=False)
    dimensions: tuple[int, int] = field(default=(0, 0), repr=False)
    page_count: int = field(default=0, repr=False)
    is_encrypted: bool = field(default=False, repr=False)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Attachment":
        """Read and validate a PNG, JPEG, GIF, WebP or PDF file.

        Args:
            path: Path of the file, absolute or relative to the working directory.

        Returns:
            An attachment for the current contents of the file.

        Raises:
            DataError: The file is unreadable, damaged, password-protected, larger than 100 MB or
                of another type.
        """
        data = _read_file(Path(path))
        return _get_attachment(Path(path).absolute(), _hash_contents(data), data)

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    @property
    def name(self) -> str:
        """The file name, without its directory."""
        return self.path.name

    @property
    def is_image(self) -> bool:
        """True for an image, False for a PDF."""
        return not self.page_count

    @property
    def data(self) -> bytes:
        """The contents, read on every access. Raises DataError if the file is gone or changed."""
        return _read_file(self.path, self.digest)

    @property
    def base64(self) -> str:
        """The contents, encoded as Base64."""
        return base64.b64encode(self.data).decode()

    @property
    def data_url(self) -> str:
        """The contents as a `data:` URL."""
        return f"data:{self.media_type};base64,{self.base64}"


_attachment_cache: dict[tuple[Path, str], Attachment] = {}  # keyed by path and digest


def coerce_attachments(value: Any) -> list[Attachment]:
    """Convert a path, an Attachment, or a list or tuple of either, to a list of attachments."""
    files = value if isinstance(value, list | tuple) else [value]
    return [file if isinstance(file, Attachment) else Attachment.read(file) for file in files]


def build_attachment_reference(entry: str, base_directory: Path, suite_directory: Path) -> str:
    """Validate a file and return its `path#digest` reference, relative to `suite_directory`.

    `entry` is a path relative to `base_directory`. Any digest that it already has is ignored.
    """
    path = base_directory / strip_attachment_digest(entry).replace("\\", "/")
    data = _read_file(path)
    # Resolving the path caches the attachment under the key that `load_attachment` looks up.
    attachment = _get_attachment(path.resolve(), _hash_contents(data), data)
    relative_path = Path(os.path.relpath(attachment.path, suite_directory))
    return f"{relative_path.as_posix()}#{attachment.digest}"


def rebase_attachment_paths(
    target_directory: Path, case: dict[str, Any], source_directory: Path
) -> dict[str, Any]:
    """Return `case` with attachment paths relative to `target_directory`, and without digests.

    The paths in `case` are absolute or relative to `source_directory`.
    """
    entries = case.get(ATTACHMENTS_COLUMN)
    if not isinstance(entries, list):
        return case
    paths = (source_directory / strip_attachment_digest(str(entry)) for entry in entries)
    relative_paths = [Path(os.path.relpath(path, target_directory)).as_posix() for path in paths]
    return case | {ATTACHMENTS_COLUMN: relative_paths}


def strip_attachment_digest(entry: str) -> str:
    """Return the path of a `path#digest` reference. A plain path is returned unchanged."""
    match = _REFERENCE_PATTERN.fullmatch(entry)
    return match[1] if match else entry


def get_attachment_references(case: Mapping[str, Any]) -> list[str]:
    """Return the case's `path#digest` references.

    An `attachments` column with any other contents, which a stored run may have, is ordinary data
    and gives an empty list.
    """
    entries = case.get(ATTACHMENTS_COLUMN)
    if not isinstance(entries, list):
        return []
    return entries if all(_REFERENCE_PATTERN.fullmatch(str(entry)) for entry in entries) else []


def load_attachment(reference: str, suite_directory: str | Path) -> Attachment:
    """Return the attachment for a `path#digest` reference.

    Raises:
        DataError: The attachment is not cached, and its file is missing or has another digest.
    """
    path, _, digest = reference.rpartition("#")
    return _get_attachment(Path(suite_directory, path).resolve(), digest)


def resolve_case_attachments(case: Mapping[str, Any], suite_directory: Path) -> Any:
    """Return `case` with its references replaced by Attachment objects, for tasks and scorers."""
    references = get_attachment_references(case)
    if not references:
        return case
    attachments = [load_attachment(reference, suite_directory) for reference in references]
    return {**case, ATTACHMENTS_COLUMN: attachments}


def inspect_unnamed_file(data: bytes) -> Attachment:
    """Return the metadata of an image or a PDF that is not on disk. Its `path` is not usable.

    Raises:
        DataError: `data` is damaged, password-protected or of another type.
    """
    return _get_attachment(Path(), _hash_contents(data), data)


def _hash_contents(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _read_file(path: Path, expected_digest: str | None = None) -> bytes:
    """Read a file, raising DataError if it is unreadable, too large or has another digest."""
    try:
        if path.stat().st_size > _MAX_ATTACHMENT_BYTES:
            max_megabytes = _MAX_ATTACHMENT_BYTES // 10**6
            raise DataError(f"{path} is larger than the limit of {max_megabytes} MB.")
        data = path.read_bytes()
    except OSError as error:
        raise DataError(f"{path} could not be read: {error.strerror}.") from None
    if expected_digest and _hash_contents(data) != expected_digest:
        raise DataError(f"{path} has changed since its case was loaded.")
    return data


def _get_attachment(path: Path, digest: str, data: bytes | None = None) -> Attachment:
    """Return the cached attachment for one version of a file, inspecting the file on first use.

    Pass `data` if the contents have already been read.
    """
    if (path, digest) not in _attachment_cache:
        data = _read_file(path, digest) if data is None else data
        _attachment_cache[path, digest] = _inspect_contents(path, digest, data)
    return _attachment_cache[path, digest]


def _inspect_contents(path: Path, digest: str, data: bytes) -> Attachment:
    """Build an attachment, detecting its type and its dimensions or page count from `data`."""
    try:
        # Images are tried first, because the metadata of one may contain a PDF header.
        attachment = _inspect_image(path, digest, data) or _inspect_pdf(path, digest, data)
    except DataError:
        raise
    except Exception as error:  # Pillow and pypdf raise many unrelated exception types
        raise DataError(f"{path} is damaged or too large: {error}") from None
    if attachment is None:
        is_lfs_pointer = data.startswith(b"version https://git-lfs")
        hint = " It is a Git LFS pointer: run `git lfs pull`." if is_lfs_pointer else ""
        raise DataError(f"{path} is not a PNG, JPEG, GIF, WebP or PDF file.{hint}")
    return attachment


def _inspect_image(path: Path, digest: str, data: bytes) -> Attachment | None:
    """Build the attachment of an image, or return None if `data` has no supported image format."""
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as image:
            # Pillow reports the multi-picture JPEGs of phone cameras as MPO.
            subtype = "jpeg" if image.format == "MPO" else str(image.format).lower()
            image.verify()
            return Attachment(path, f"image/{subtype}", len(data), digest, image.size)
    except UnidentifiedImageError:
        return None


def _inspect_pdf(path: Path, digest: str, data: bytes) -> Attachment | None:
    """Build the attachment of a PDF, or return None if `data` has no PDF header."""
    from pypdf import PdfReader

    header_offset = data.find(b"%PDF-", 0, _MAX_PDF_HEADER_OFFSET_BYTES + len(b"%PDF-"))
    if header_offset < 0:
        return None
    reader = PdfReader(io.BytesIO(data[header_offset:]))  # offsets are relative to the header
    if reader.is_encrypted and not reader.decrypt(""):
        raise DataError(f"{path} requires a password. Save a copy without encryption.")
    if not (page_count := len(reader.pages)):
        raise ValueError("it has no pages")
    return Attachment(
        path, "application/pdf", len(data), digest, (0, 0), page_count, reader.is_encrypted
    )
