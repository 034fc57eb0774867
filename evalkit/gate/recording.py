"""`<name>.recording.jsonl`: the trials behind a baseline, which `check --affected` replays.

The first line is a header, and each further line is one case. Both hold hashes of the baseline that
they were written with. A line that is damaged, or that belongs to another baseline, is ignored.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from evalkit._utils.files import write_text_atomically
from evalkit._utils.text import compute_digest
from evalkit.gate.baseline import Baseline
from evalkit.gate.baseline_file import BASELINE_SUFFIX
from evalkit.pipeline.exchanges import Exchange
from evalkit.runner.recorder import RecordedTrial, Recording
from evalkit.storage.versioned_format import JsonObject, encode_json_lines

RECORDING_SUFFIX = ".recording.jsonl"
FORMAT_VERSION = 1
MAX_SIZE_MB = 50  # GitHub warns of a larger file, and rejects one of twice the size

_GIT_ATTRIBUTES_LINE = f"*{RECORDING_SUFFIX} linguist-generated"


def get_recording_path(baseline_path: Path) -> Path:
    """Return the path of the recording that belongs to the baseline at `baseline_path`."""
    return baseline_path.with_name(
        baseline_path.name.removesuffix(BASELINE_SUFFIX) + RECORDING_SUFFIX
    )


def read_recording(path: Path, baseline: Baseline) -> Recording | None:
    """Read the cases that are intact and match `baseline`.

    Returns:
        The cases, of which a missing file has none. None if the suite was too large to record.
    """
    header, lines = read_lines(path)
    if header.get("too_large"):
        return None
    if header.get("task") != _hash_task(baseline):
        return {}
    return {
        case_id: decode_trials(line["trials"])
        for line in lines
        if (case_id := line["id"]) in baseline.cases
        and line.get("baseline") == compute_digest(baseline.cases[case_id].results)
    }


def write_recording(path: Path, recording: Recording, baseline: Baseline) -> bool:
    """Replace the file with the recording of `baseline`, and mark it as generated for git.

    Returns:
        False if the recording exceeds `MAX_SIZE_MB`. The file then only states that.
    """
    header = {"format": FORMAT_VERSION, "task": _hash_task(baseline)}
    lines = [
        {
            "id": case_id,
            "baseline": compute_digest(baseline.cases[case_id].results),
            "trials": encode_trials(recording[case_id]),
        }
        for case_id in sorted(recording)
    ]
    is_written = write_lines(path, header, lines)
    attributes_path = path.with_name(".gitattributes")
    attributes = attributes_path.read_bytes() if attributes_path.exists() else b""
    if RECORDING_SUFFIX.encode() not in attributes:
        separator = b"\n" if attributes and not attributes.endswith(b"\n") else b""
        attributes_path.write_bytes(attributes + separator + f"{_GIT_ATTRIBUTES_LINE}\n".encode())
    return is_written


def read_lines(path: Path) -> tuple[JsonObject, Iterator[JsonObject]]:
    """Read the header and the intact case lines. A file that cannot be used has neither."""
    with suppress(OSError):
        if path.stat().st_size <= 2 * MAX_SIZE_MB * 10**6:  # allows for changed line endings
            lines = filter(None, map(_parse_line, path.read_bytes().splitlines()))
            header: JsonObject = next(lines, {})
            if header.get("format") == FORMAT_VERSION:
                return header, (line for line in lines if "trials" in line)
    return {}, iter([])


def write_lines(path: Path, header: JsonObject, lines: list[JsonObject]) -> bool:
    """Write the lines with their checksums. If they are too large, write only a marked header.

    Returns:
        Whether the lines were written.
    """
    text = encode_json_lines(*map(_add_checksum, [header, *lines]))
    is_too_large = len(text.encode()) > MAX_SIZE_MB * 10**6
    if is_too_large:
        text = encode_json_lines(_add_checksum(header | {"too_large": True}))
    write_text_atomically(path, text)
    return not is_too_large


def encode_trials(trials: dict[int, RecordedTrial]) -> list[JsonObject]:
    """Encode each distinct trial of a case once, with the repetitions that it stands for."""
    encoded_trials: dict[str, JsonObject] = {}
    for repetition, trial in sorted(trials.items()):
        encoded_trial: JsonObject = {
            "repetitions": [],
            "output": trial.output,
            "scores": trial.scores,
            "exchanges": [exchange._asdict() for exchange in trial.exchanges],
        }
        encoded_trial = encoded_trials.setdefault(_hash_content(trial), encoded_trial)
        encoded_trial["repetitions"].append(repetition)
    return list(encoded_trials.values())


def decode_trials(encoded_trials: list[JsonObject]) -> dict[int, RecordedTrial]:
    """Reverse `encode_trials`. The repetitions of one distinct trial share one object."""
    trials: dict[int, RecordedTrial] = {}
    for encoded_trial in encoded_trials:
        exchanges = [Exchange(**exchange) for exchange in encoded_trial["exchanges"]]
        trial = RecordedTrial(encoded_trial["output"], encoded_trial["scores"], exchanges)
        trials |= dict.fromkeys(encoded_trial["repetitions"], trial)
    return trials


def _hash_content(trial: RecordedTrial) -> str:
    """Hash a trial without its usage, its timing and the ids that a provider generates.

    Later requests repeat those ids, so only the first request counts.
    """
    responses = [
        [response["text"], [call[1:] for call in response.get("tool_calls", [])]]
        for _, response in trial.exchanges
    ]
    return compute_digest([trial.output, trial.scores, trial.exchanges[0].request, responses])


def _hash_task(baseline: Baseline) -> str:
    return compute_digest([baseline.setup.fingerprint, baseline.setup.texts])


def _add_checksum(line: JsonObject) -> JsonObject:
    return line | {"checksum": compute_digest(line)}


def _parse_line(content: bytes) -> Any:
    """Return a line without its checksum, or None if it is damaged."""
    with suppress(ValueError, RecursionError):
        line = json.loads(content)
        if isinstance(line, dict) and line.pop("checksum", None) == compute_digest(line):
            return line
    return None
