"""The report data file: gzipped JSON Lines, with the report first and then each long string."""

import gzip
import zlib
from pathlib import Path

from evalkit.storage.long_texts import LongTextExtractor, restore_long_texts
from evalkit.storage.migrations import REPORT_DATA_FORMAT
from evalkit.storage.versioned_format import JsonObject, encode_json_lines

_COMPRESSION_LEVEL = 3


def write_report_file(report: JsonObject, path: Path) -> None:
    """Write `report` with credentials redacted. Equal reports give identical bytes."""
    extractor = LongTextExtractor()
    first_line = {"format": REPORT_DATA_FORMAT.version, "report": extractor.extract_texts(report)}
    with (
        path.open("wb") as file,
        gzip.GzipFile("", "wb", _COMPRESSION_LEVEL, file, mtime=0) as gzip_file,
    ):
        gzip_file.write(encode_json_lines(first_line).encode())
        for text, key in extractor.keys_by_text.items():
            gzip_file.write(encode_json_lines({key: text}).encode())


def read_report_file(path: Path, location: str) -> JsonObject:
    """Read the report in `path`, migrated to the current version.

    Raises:
        DataError: If the file is unreadable, corrupt or too new. It starts with `location`.
    """
    texts_by_key: dict[str, str] = {}
    try:
        with gzip.open(path) as lines:
            first_line = REPORT_DATA_FORMAT.decode_json(lines.readline(), location)
            for line in lines:
                texts_by_key |= REPORT_DATA_FORMAT.decode_json(line, location)
        if texts_by_key:
            first_line = restore_long_texts(first_line, texts_by_key.__getitem__)
    except KeyError as error:
        cause = f"a long text is missing: {error.args[0]}"
        raise REPORT_DATA_FORMAT.build_error(location, cause) from error
    except (OSError, EOFError, zlib.error) as error:
        cause = str(getattr(error, "strerror", None) or error)
        raise REPORT_DATA_FORMAT.build_error(location, cause) from error
    report = first_line.get("report", {})
    return REPORT_DATA_FORMAT.migrate(report, first_line.get("format"), location)
