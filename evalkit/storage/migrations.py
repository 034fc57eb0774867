"""The version of each stored format, and the migrations from its older versions.

Data is migrated as JSON when it is loaded, so the code that consumes it sees only the current
version. Each function converts one version to the next.
"""

import re
from typing import Any

from evalkit.errors import BaselineError, DataError, StoreError
from evalkit.storage.versioned_format import JsonObject, VersionedFormat

# Versions 1 and 2 of the store held a trial as an array in this order. Version 1 had no `said`.
_TRIAL_ARRAY_FIELDS = (
    *("status", "output", "error", "stop_reason", "model", "latency_s", "input_tokens"),
    *("output_tokens", "cache_read_tokens", "cache_write_tokens", "cost_usd", "judge_cost_usd"),
    *("spent_usd", "cached", "list_cost_usd", "saved_usd", "retries", "structured", "scores"),
    *("transcript", "said"),
)
_RULE_STATUS_BY_VERDICT = {"regressed": "failed", "invalid": "undecided", "pass": "passed"}


def migrate_stored_trial(trial: JsonObject | list[Any]) -> JsonObject:
    """Convert a row of the store's `trials` table to the current version.

    The JSON type identifies the version, because a resumed run can have rows of several.
    """
    if isinstance(trial, list):
        return dict(zip(_TRIAL_ARRAY_FIELDS, trial, strict=False))
    return trial


def _migrate_run_header_v1(header: JsonObject) -> JsonObject:
    """Extract a workbench attempt's tag from the variant name, where version 1 kept it."""
    match = re.fullmatch(r"attempt (\d+): (.+)", header["variant"], re.DOTALL)
    if match and header["purpose"] == "run":
        header["attempt"] = {"number": int(match[1]), "cases": match[2]}
    return header


def _migrate_run_header_v2(header: JsonObject) -> JsonObject:
    """Set the parent of an attempt that has none to the preceding attempt, in place."""
    attempt = header.get("attempt")
    if attempt and attempt.get("parent") is None:
        attempt["parent"] = attempt["number"] - 1
    return header


def _migrate_check_v1(check: JsonObject) -> JsonObject:
    """Convert reasons to rule outcomes, the comparison to a diff, and one note to a caveat."""
    outcome_messages = {outcome["message"] for outcome in check["outcomes"]}
    status = _RULE_STATUS_BY_VERDICT[check["verdict"]]
    missing_outcomes = [
        {"rule": "complete", "status": status, "message": reason}
        for reason in check["reasons"]
        if reason not in outcome_messages
    ]
    migrated = check | {"outcomes": missing_outcomes + check["outcomes"]}
    if comparison := check["comparison"]:
        [after] = comparison["after"]
        migrated["diff"] = after | {"before": comparison["before"], "after": after["variant"]}
    if check["baseline_prompt"] is not None:
        migrated["baseline_texts"] = {"prompt": check["baseline_prompt"]}
    base = check["base"]
    if base and base["lowered"]:
        migrated["caveats"] = [{"label": "the baseline changed", "sentence": base["message"]}]
        migrated["notes"] = [note for note in check["notes"] if note != base["message"]]
    return migrated


def _migrate_check_v3(check: JsonObject) -> JsonObject:
    """Convert the extra trials, which version 3 stored by column, to a list of trials."""
    check["retries"] = to_rows(check["retries"])
    return check


def to_rows(table: JsonObject | list[JsonObject]) -> list[JsonObject]:
    """Convert a table of a stored check to rows. Before version 3, it already is a list of rows."""
    if isinstance(table, list):
        return table
    return [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]


def _migrate_baseline_v1(header: JsonObject) -> JsonObject:
    """Mark the baseline as having only pass counts, with no score values."""
    return header | {"has_scores": False}


def _migrate_report_v1(report: JsonObject) -> JsonObject:
    """Version the embedded check, rename agreement fields, and nest the history's runs."""
    history = [
        {"run": row | {"cases": [], "trials": []}, "totals": row, "verdict": row["verdict"]}
        for row in report["history"]
    ]
    return report | {
        "check": report["check"] and report["check"] | {"format": 1},
        "agreements": [_migrate_agreement_v1(agreement) for agreement in report["agreements"]],
        "history": history,
    }


def _migrate_agreement_v1(agreement: JsonObject) -> JsonObject:
    groups = {
        grouping: {
            name: _migrate_agreement_v1(group) for name, group in agreement[grouping].items()
        }
        for grouping in ("categories", "criteria", "people")
    }
    renamed_fields = {"counts": agreement["confusion"], "disputed": agreement["disagreements"]}
    return agreement | groups | renamed_fields


def _migrate_report_v2(report: JsonObject) -> JsonObject:
    """Migrate the embedded runs, version the embedded check, and drop empty trial inputs.

    An empty input stood for the case's own.
    """
    for run in [report["run"], *(stored["run"] for stored in report["history"])]:
        _migrate_run_header_v2(run)
    if report["check"]:
        report["check"].setdefault("format", 2)
    for trial in report["run"]["trials"]:
        if not trial["input"]:
            del trial["input"]
    return report


STORE_FORMAT = VersionedFormat(
    version=3,
    error_type=StoreError,
    migrations={1: _migrate_run_header_v1, 2: _migrate_run_header_v2},
    corruption_hint="Move it aside to start a new store.",
)
CHECK_FORMAT = VersionedFormat(
    version=4,
    error_type=StoreError,
    migrations={1: _migrate_check_v1, 3: _migrate_check_v3},
)
BASELINE_FORMAT = VersionedFormat(
    version=2,
    error_type=BaselineError,
    migrations={1: _migrate_baseline_v1},
    corruption_hint="Restore the file from git, or delete it and run `evalkit accept`.",
    merge_conflict_hint=(
        "Take the side of the branch that you merge into, then run `evalkit accept`."
    ),
)
REPORT_DATA_FORMAT = VersionedFormat(
    version=3,
    error_type=DataError,
    migrations={1: _migrate_report_v1, 2: _migrate_report_v2},
)
