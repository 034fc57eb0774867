"""Trials and run headers as JSON objects.

The store, stored checks and report data all use this one encoding of a trial: an object of its
fields, without those that have their default value.
"""

from collections.abc import Collection
from dataclasses import MISSING, asdict, fields, replace
from typing import Any

from evalkit.pipeline.unattributed_cost import UnattributedCost
from evalkit.records.run import (
    AttemptTag,
    RunRecord,
    ScoreRow,
    ScorerSetup,
    Setup,
    Trial,
    format_case_input,
    get_case_category,
    get_expected_values,
)
from evalkit.storage.migrations import STORE_FORMAT
from evalkit.storage.versioned_format import JsonObject

# The fields that a trial stored with its run can omit: `derive_trial_fields` restores them.
DERIVED_TRIAL_FIELDS = frozenset({"run_id", "suite", "variant", "category", "input", "expected"})

# Stored trials depend on these values: changing a default of `Trial` requires a migration.
_TRIAL_DEFAULTS = [
    (field.name, field.default if field.default_factory is MISSING else field.default_factory())
    for field in fields(Trial)
]


def serialize_trial(trial: Trial, omit: Collection[str] = ()) -> JsonObject:
    """Return the trial's fields, except those in `omit` and those that have their default."""
    return {
        name: value
        for name, default in _TRIAL_DEFAULTS
        if name not in omit and (value := getattr(trial, name)) != default
    }


def deserialize_trial(data: JsonObject) -> Trial:
    """Rebuild a trial from the result of `serialize_trial`, merged with any omitted fields.

    This does not validate. For data from outside the store, use `parse_dataclass(Trial, ...)`.
    """
    trial = Trial(**data)
    trial.scores = list(map(ScoreRow._make, trial.scores))
    return trial


def derive_trial_fields(run: RunRecord, case: dict[str, Any]) -> JsonObject:
    """Compute the fields that all trials of `case` in `run` have in common."""
    return {
        "run_id": run.id,
        "suite": run.suite,
        "variant": run.variant,
        "case_id": case["id"],
        "category": get_case_category(case),
        "input": format_case_input(case, run.setup.columns),
        "expected": get_expected_values(case),
    }


def serialize_run_header(run: RunRecord) -> JsonObject:
    """Return the run's fields, except its cases and trials, with the store's format version."""
    header = asdict(replace(run, cases=[], trials=[]))
    del header["cases"], header["trials"]
    return header | {"format": STORE_FORMAT.version}


def deserialize_run_header(header: JsonObject, location: str) -> RunRecord:
    """Rebuild a run, without cases or trials, from a header of any version.

    This avoids pydantic, whose import would be most of the time that listing runs takes.
    """
    header = STORE_FORMAT.migrate(header, header.pop("format", 1), location)
    setup = header.pop("setup")
    for name, scorer in setup["scorers"].items():
        for criterion, anchors in scorer["criteria"].items():
            scorer["criteria"][criterion] = {int(score): text for score, text in anchors.items()}
        scorer.pop("format_1_fingerprint", None)  # an obsolete field of versions 2 and 3
        setup["scorers"][name] = ScorerSetup(**scorer)
    attempt = header.pop("attempt", None)
    losses = header.pop("losses", {})
    return RunRecord(
        setup=Setup(**setup),
        cases=[],
        attempt=attempt and AttemptTag(**attempt),
        losses=UnattributedCost(**losses),
        **header,
    )
