"""The ids of the models that replied to judges and to a simulated user."""

from collections.abc import Iterable, Mapping

SIMULATED_USER = "simulated user"


def collect_judge_models(mappings: Iterable[Mapping[str, list[str]]]) -> dict[str, list[str]]:
    """Return the sorted union of the model ids of several trials or baselines, by scorer name."""
    ids_by_name: dict[str, set[str]] = {}
    for mapping in mappings:
        for name, model_ids in mapping.items():
            ids_by_name.setdefault(name, set()).update(model_ids)
    return {name: sorted(model_ids) for name, model_ids in sorted(ids_by_name.items())}
