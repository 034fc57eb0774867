"""The conditions under which a stored run can be resumed."""

from evalkit._utils.text import compute_digest, format_list
from evalkit.errors import ConfigError
from evalkit.records.run import RunRecord
from evalkit.runner.plan import Plan
from evalkit.storage.snapshots import MAX_FILE_COUNT, MAX_TOTAL_BYTES, find_changed_files
from evalkit.storage.store import Store


def runs_project_code(plan: Plan) -> bool:
    """Return whether `plan` executes the user's code, which may read any file of the project.

    Otherwise the fingerprints and the hash of the cases cover every input.
    """
    is_app = plan.task.kind not in ("prompt", "recorded")
    return is_app or plan.task.has_tools or plan.has_hooks or plan.has_function_scorer


def require_resumable(run: RunRecord, plan: Plan, is_for_gate: bool) -> None:
    """Raise `ConfigError` if continuing `run` with `plan` would mix two versions.

    Outside the gate, the project's files may change, because that is how errors get fixed. The run
    then loses its snapshot, so that the gate cannot resume it later.
    """
    changed_parts = _find_changed_parts(run, plan, is_for_gate)
    changed_files = _find_changed_project_files(run, plan) if runs_project_code(plan) else []
    refusal = f"Run {run.id} cannot be resumed, because"
    if changed_parts:
        file_names = changed_files or _find_changed_prompt_files(run, plan)
        details = f" Changed files: {format_list(file_names)}." if file_names else ""
        raise ConfigError(f"{refusal} its {format_list(changed_parts)} changed.{details}")
    if changed_files == []:
        return
    if not is_for_gate:
        with Store() as store:
            store.delete_snapshot(run.id)
    elif changed_files:
        raise ConfigError(
            f"{refusal} {format_list(changed_files)} changed since it started, and its results "
            "would mix two versions of the project. Start again without --resume."
        )
    else:
        raise ConfigError(
            f"{refusal} the project's files cannot be compared with those at its start. Either an "
            "older release stored it, `run` resumed it after an edit, its git commit is gone, or "
            f"the uncommitted files exceed {MAX_FILE_COUNT:,} files or {MAX_TOTAL_BYTES >> 20} MB. "
            "Start again without --resume."
        )


def _find_changed_parts(run: RunRecord, plan: Plan, is_for_gate: bool) -> list[str]:
    """Return the parts of `plan`, such as "cases", that are not as they were in `run`."""
    stored, current = run.setup, plan.setup
    allows_code_change = current.kind == "function" and not is_for_gate
    has_task_changed = stored.kind != current.kind or (
        stored.fingerprint != current.fingerprint and not allows_code_change
    )
    has_changed = {
        "suite": run.suite != plan.name,
        "cases": run.dataset_hash != compute_digest(plan.cases),
        "prompt": stored.prompt != current.prompt,
        "model": stored.model != current.model,
        "scorers": bool(stored.diff_scorers(current)),
        "repetitions": run.repetitions != plan.repetitions,
    }
    changed_parts = [part for part, is_changed in has_changed.items() if is_changed]
    # The task's fingerprint covers the prompt and model, so it is named only if nothing else is.
    return changed_parts or (["task"] if has_task_changed else [])


def _find_changed_project_files(run: RunRecord, plan: Plan) -> list[str] | None:
    """Return the files that changed since `run` started, or None if that is unknown."""
    with Store() as store:
        snapshot = store.load_snapshot(run.id)
        excluded_paths = set(store.list_output_files())
    if plan.file:  # its gate rules may change, and its task and scorers have fingerprints
        excluded_paths.add(plan.file.resolve())
    return find_changed_files(snapshot, plan.directory, excluded_paths) if snapshot else None


def _find_changed_prompt_files(run: RunRecord, plan: Plan) -> list[str]:
    """Return the prompt's file and included files whose text is not as it was in `run`."""
    texts = plan.setup.texts
    return [
        str(path)
        for name, path in plan.task.task_under_test.text_files.items()
        if run.setup.texts.get(name) != texts[name]
    ]
