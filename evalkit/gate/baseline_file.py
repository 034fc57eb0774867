"""`<name>.baseline.jsonl`: sorted JSON Lines that people review and git merges.

Header lines hold the task, the scorers, the rules and the measurements. Each further line is one
case, by id. Nothing in the file names a time, a run or an absolute path.

A case's cost and tokens are the numbers on its line times the file's `scale`. A longer prompt,
which raises the cost of every case, therefore changes only the header.
"""

import re
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from evalkit._utils.files import to_safe_file_stem, write_text_atomically
from evalkit._utils.text import compute_digest
from evalkit.errors import BaselineError
from evalkit.gate.baseline import Baseline
from evalkit.records.case_results import CaseResult
from evalkit.records.run import ScorerSetup, Setup
from evalkit.storage.migrations import BASELINE_FORMAT
from evalkit.storage.versioned_format import JsonObject, encode_json_lines

BASELINE_SUFFIX = ".baseline.jsonl"
SCALED_FIELDS = ("cost_usd", "tokens")
MAX_OUTPUT_LENGTH = 2000  # characters

_THROUGH_FIRST_CASE = re.compile(rb'(?:.*\n)*?\{"id": .*')
_STORED_FIELDS = [field.name for field in fields(CaseResult) if field.compare]


def get_baseline_path(directory: Path | str, name: str) -> Path:
    """Return the path of the baseline of the suite called `name`."""
    return Path(directory) / f"{to_safe_file_stem(name)}{BASELINE_SUFFIX}"


def truncate_output(case: CaseResult) -> CaseResult:
    """Return `case` with at most `OUTPUT_LIMIT` characters of output, and its hash if truncated."""
    if not case.output or len(case.output) <= MAX_OUTPUT_LENGTH:
        return case
    prefix = case.output[: MAX_OUTPUT_LENGTH - 1]
    return replace(case, output=f"{prefix}…", output_hash=compute_digest(case.output, 8))


def write_baseline(path: Path, baseline: Baseline) -> None:
    """Write `baseline` to `path` atomically."""
    setup = asdict(baseline.setup)
    prompt, templates = setup.pop("prompt"), setup.pop("templates")
    scorers = sorted(baseline.setup.scorers.items())
    setup["scorers"] = {name: _encode_scorer(scorer) for name, scorer in scorers}
    header = {
        "format": BASELINE_FORMAT.version,
        "suite": baseline.suite,
        "setup": _drop_empty(setup),
    }
    header |= {key: names for key in ("skipped", "abstainers") if (names := getattr(baseline, key))}
    measurements = {
        "models": baseline.models,
        **_drop_empty({"judge_models": baseline.judge_models}),
        "p50_latency_s": _round_significant(baseline.p50_latency_s, 3),
        "p95_latency_s": _round_significant(baseline.p95_latency_s, 3),
        "scale": {name: _round_significant(factor, 9) for name, factor in baseline.scale.items()},
        "reason": baseline.reason,
    }
    lines = [
        header | ({} if baseline.has_scores else {"has_scores": False}),
        {"rules": baseline.rules, "vote": baseline.vote},
        {"prompt": prompt} | _drop_empty({"templates": templates}),
        measurements,
        *(_encode_case(case, baseline.scale) for _, case in sorted(baseline.cases.items())),
    ]
    write_text_atomically(path, encode_json_lines(*lines))


def _encode_scorer(scorer: ScorerSetup) -> JsonObject:
    stored_fields = ("fingerprint", "columns", "model", "better", "files")
    scorer = replace(scorer, files=dict(sorted(scorer.files.items())))
    subscores = {"subscores": scorer.subscores} if scorer.subscores else {}
    return _drop_empty({name: getattr(scorer, name) for name in stored_fields}) | subscores


def _encode_case(case: CaseResult, scale: dict[str, float]) -> JsonObject:
    case = truncate_output(case)
    line = {name: getattr(case, name) for name in _STORED_FIELDS}
    line["errors"], line["must_pass"] = case.errors or None, case.must_pass or None
    for name in SCALED_FIELDS:
        line[name] = line[name] and _round_significant(line[name] / scale.get(name, 1), 7)
    return _drop_empty(line)


def read_baseline(path: Path) -> Baseline | None:
    """Read the baseline at `path`, or return None if there is no such file."""
    return None if (data := _read_bytes(path)) is None else parse_baseline(data, str(path))


def read_setup(path: Path) -> Setup | None:
    """Read the task and the scorers of the baseline at `path`, parsing no case but the first."""
    if (data := _read_bytes(path)) is None:
        return None
    match = _THROUGH_FIRST_CASE.match(data)
    return parse_baseline(match[0] if match else data, str(path)).setup


def _read_bytes(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise BaselineError(f"{path}: could not be read: {error.strerror}.") from error


def parse_baseline(data: bytes, source: str) -> Baseline:
    """Parse the content of a baseline file of any supported format.

    Raises:
        BaselineError: If `data` is corrupt. The message names `source` and the line.
    """
    header: JsonObject = {}
    cases: dict[str, CaseResult] = {}
    for number, text in enumerate(data.splitlines(), 1):
        location = f"{source}, line {number}"
        line = BASELINE_FORMAT.decode_json(text, location) if text.strip() else {}
        if "id" in line:
            case = _parse_case(line, location)
            if cases.setdefault(case.id, case) is not case:
                raise BASELINE_FORMAT.build_error(location, f"case {case.id!r} is given twice")
        elif duplicates := line.keys() & header.keys():
            raise BASELINE_FORMAT.build_error(location, f"{min(duplicates)!r} is given twice")
        else:
            header |= line
            BASELINE_FORMAT.validate_version(line.get("format", 1), location)
    if "format" not in header or not isinstance(header.get("setup"), dict) or not cases:
        raise BASELINE_FORMAT.build_error(source, "the baseline is incomplete")
    header = BASELINE_FORMAT.migrate(header, header["format"], source)
    texts = {"prompt": header.get("prompt"), "templates": header.get("templates", {})}
    setup = {"columns": [], "scorers": {}} | header["setup"] | texts
    baseline = BASELINE_FORMAT.parse_dataclass(
        Baseline, header | {"setup": setup, "cases": {}}, source
    )
    for case in cases.values():
        case.cost_usd = case.cost_usd and case.cost_usd * baseline.scale.get("cost_usd", 1)
        case.tokens = case.tokens and case.tokens * baseline.scale.get("tokens", 1)
    return replace(baseline, cases=cases)


def _parse_case(line: JsonObject, location: str) -> CaseResult:
    case = BASELINE_FORMAT.parse_dataclass(CaseResult, line, location)
    counts = [case.passed, *map(case.count_passes, case.failed)]
    if case.trials + case.errors < 1 or not all(0 <= count <= case.trials for count in counts):
        problem = f"{case.passed} of {case.trials} trials cannot have passed"
        raise BASELINE_FORMAT.build_error(location, problem)
    return case


def _drop_empty(line: JsonObject) -> JsonObject:
    return {key: value for key, value in line.items() if value is not None and value != {}}


def _round_significant(value: Any, digits: int) -> Any:
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value
