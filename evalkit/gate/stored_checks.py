"""Serialization and storage of a check's decision, for later reports and blame."""

from operator import attrgetter

from evalkit.gate.changes import CaseChange
from evalkit.gate.decision import Decision
from evalkit.records.run import RunRecord
from evalkit.storage.migrations import CHECK_FORMAT, to_rows
from evalkit.storage.serialization import serialize_trial
from evalkit.storage.store import Store
from evalkit.storage.versioned_format import JsonObject


def serialize_decision(decision: Decision) -> JsonObject:
    """Return the decision's fields, without its run and without the inputs that the run has."""
    data = {"format": CHECK_FORMAT.version, **vars(decision)}
    del data["run"]
    data["retries"] = [serialize_trial(trial) for trial in decision.retries]
    if decision.diff:
        # The table has a row per case, and is much smaller and faster to encode by column.
        names = [name for name in CaseChange.__slots__ if name != "input"]
        columns = {name: list(map(attrgetter(name), decision.diff.cases)) for name in names}
        data["diff"] = vars(decision.diff) | {"cases": columns}
    return data


def deserialize_decision(data: JsonObject, run: RunRecord, location: str) -> Decision:
    """Rebuild the decision about `run` from any version of `serialize_decision`'s result."""
    data = CHECK_FORMAT.migrate(data, data.get("format", 1), location)
    if diff := data.get("diff"):
        inputs = {trial.case_id: trial.input for trial in run.trials}
        diff["cases"] = to_rows(diff["cases"])
        for row in diff["cases"]:
            row["input"] = row.get("input") or inputs.get(row["case_id"], "")
    return CHECK_FORMAT.parse_dataclass(Decision, data | {"run": run}, location)


def save_decision(decision: Decision) -> None:
    """Store a decision with its run."""
    with Store() as store:
        store.save_check(decision.run.id, decision.verdict, serialize_decision(decision))


def load_decision(run_id: str) -> Decision | None:
    """Load the decision about a run, or return None if the run was not a check."""
    with Store() as store:
        data = store.load_check(store.resolve_run_id(run_id))
        if not data or "outcomes" not in data:
            return None
        return deserialize_decision(data, store.load_run(run_id), f"{store.path}, run {run_id}")
