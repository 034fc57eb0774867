"""The model responses of a suite's last check or unfinished accept, for the next accept to reuse.

They are kept in the store's directory, as one file per suite in the format of a recording.
"""

import os
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from evalkit._utils.text import compute_digest
from evalkit.gate.recording import (
    FORMAT_VERSION,
    decode_trials,
    encode_trials,
    read_lines,
    write_lines,
)
from evalkit.runner.recorder import Recording
from evalkit.storage.paths import get_responses_directory

MAX_AGE = timedelta(hours=24)


@dataclass
class RecentResponses:
    """Trials whose responses are new enough to describe the model as it is now.

    Attributes:
        run_id: Id of the run that saved them.
        recording: The trials.
        started: When the command that received the oldest response started.
    """

    run_id: str = ""
    recording: Recording = field(default_factory=dict)
    started: datetime = field(default_factory=lambda: datetime.now(UTC))


def save_recent_responses(baseline_path: Path, responses: RecentResponses) -> None:
    """Replace the responses of the suite whose baseline is at `baseline_path`."""
    path = _get_path(baseline_path)
    if not responses.recording:
        path.unlink(missing_ok=True)
        return
    header = {
        "format": FORMAT_VERSION,
        "run_id": responses.run_id,
        "started": responses.started.isoformat(),
        "servers": _hash_servers(),
    }
    lines = [
        {"id": case_id, "trials": encode_trials(trials)}
        for case_id, trials in responses.recording.items()
    ]
    write_lines(path, header, lines)


def load_recent_responses(baseline_path: Path) -> RecentResponses:
    """Load a suite's responses. There are none if they have expired, or came from other servers."""
    header, lines = read_lines(_get_path(baseline_path))
    if header.get("servers") != _hash_servers():
        return RecentResponses()
    started = datetime.fromisoformat(header["started"])
    if datetime.now(UTC) - started >= MAX_AGE:
        return RecentResponses()
    recording = {line["id"]: decode_trials(line["trials"]) for line in lines}
    return RecentResponses(header["run_id"], recording, started)


def _get_path(baseline_path: Path) -> Path:
    return get_responses_directory() / f"{compute_digest(str(baseline_path))}.jsonl"


def _hash_servers() -> str:
    """Hash the base URLs in the environment, which the hash of a request leaves out."""
    return compute_digest(
        {name: url for name, url in os.environ.items() if name.endswith("_BASE_URL")}
    )
