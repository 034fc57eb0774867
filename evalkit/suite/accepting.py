"""The `accept` workflow: measure the cases, then write the baseline and its recording."""

from dataclasses import replace

from evalkit._utils.files import lock_file
from evalkit._utils.text import format_count, format_list
from evalkit.errors import BaselineError
from evalkit.gate.accept import accept
from evalkit.gate.accept_plan import AcceptPlan, plan_accept
from evalkit.gate.baseline_file import read_baseline
from evalkit.gate.evidence import TrialBuffer
from evalkit.gate.recent_responses import (
    RecentResponses,
    load_recent_responses,
    save_recent_responses,
)
from evalkit.gate.recording import MAX_SIZE_MB, get_recording_path, read_recording, write_recording
from evalkit.gate.rules import Rules
from evalkit.results.check import AcceptResult
from evalkit.runner.launch import Launcher
from evalkit.runner.options import RunOptions
from evalkit.runner.plan import Plan
from evalkit.runner.recorder import RecordedTrial, Recorder, Recording, merge_recordings
from evalkit.storage.history import list_stored_runs
from evalkit.suite.edited_files import require_current_files
from evalkit.suite.gating import (
    build_gate_input,
    can_results_vary,
    select_cases,
)
from evalkit.suite.replay import Replay, replay_recording


def accept_baseline(
    full_plan: Plan, rules: Rules, options: RunOptions, *, reason: str | None, measure_all: bool
) -> AcceptResult:
    """Measure the cases that need it, and write the baseline. See `Suite.accept`."""
    require_current_files(full_plan)
    launcher = Launcher(full_plan, _exclude_skipped_judges(full_plan, options), cache=False)
    gate_input = build_gate_input(launcher.full_plan, launcher.plan, rules)
    plan = plan_accept(gate_input, measure_all or _is_baseline_outdated(full_plan))
    replay = Replay() if measure_all else replay_recording(launcher, gate_input.path, plan.previous)
    if launcher.plan.models and not replay.disabled_reason:
        # Even an unchanged prompt is measured where the recording is missing or out of date.
        ids = {*plan.ids, *(gate_input.selected_scorer_names.keys() - replay.unaffected.keys())}
        plan = replace(plan, ids=[key for key in gate_input.selected_scorer_names if key in ids])
    if reason and not plan.ids:
        # A reason implies a regression, which can be recorded only by measuring it.
        plan = plan_accept(gate_input, measure_all=True)

    recorder = Recorder()
    if plan.ids:
        responses = load_recent_responses(gate_input.path)
        if not measure_all and options.get("cache") is not False:
            plan, recorder.source = _select_responses(plan, replay, responses.recording, reason)
        result = _measure_and_accept(launcher, plan, recorder, responses, reason)
    else:
        baseline = accept(plan, None, None)
        result = AcceptResult.from_baseline(gate_input.path, baseline, full_plan.vote)
    if measure_all:  # only now, since an app that caches its results would keep the replayed ones
        replay = replay_recording(launcher, gate_input.path, plan.previous)
    with lock_file(gate_input.path):  # a concurrent accept may be recording other cases
        recording_note = _update_recording(launcher, plan, replay, recorder)
    return replace(result, notes=[*result.notes, *filter(None, [recording_note])])


def _select_responses(
    plan: AcceptPlan, replay: Replay, recent: Recording, reason: str | None
) -> tuple[AcceptPlan, Recording]:
    """Select the trials whose responses are reused, and return them with the adjusted plan.

    Each case has one source, so that its result never mixes two versions of a model. That is
    `recent`, or the recording in two situations:

    - a scorer changed, and the case's task reproduces its recorded outputs;
    - the change affects only other cases, and there is no `reason`, which may be the model's drift.
    """
    previous, suite = plan.previous, plan.suite
    if previous is None:
        return plan, recent
    recorded: Recording = {}
    if previous.setup.diff_scorers(suite.selected_setup):
        recorded = {key: replay.recording[key] for key in replay.same_output_ids}
        trial_limits = {key: len(trials) for key, trials in recorded.items()}
        plan = replace(plan, same_output_ids=replay.same_output_ids, trial_limits=trial_limits)
    elif not reason and (
        replay.differences or suite.selected_scorer_names.keys() - previous.cases.keys()
    ):
        recorded = {key: trials for key, trials in replay.unaffected.items() if key not in recent}
    replayed_ids = frozenset(recorded.keys() & replay.unaffected.keys())
    return replace(plan, replayed_ids=replayed_ids), recent | recorded


def _measure_and_accept(
    launcher: Launcher,
    plan: AcceptPlan,
    recorder: Recorder,
    responses: RecentResponses,
    reason: str | None,
) -> AcceptResult:
    """Run `plan.ids` and write the baseline. After a failure, keep the responses for a retry."""
    full_plan, path = launcher.full_plan, plan.suite.path
    can_vary = can_results_vary(full_plan)
    has_adaptive_repetitions = launcher.options.get("repetitions") is None
    launcher.plan = replace(select_cases(launcher.plan, plan.ids), recorder=recorder)
    if has_adaptive_repetitions:
        repetitions = max(plan.repetitions, full_plan.repetitions) if can_vary else 1
        launcher.plan = replace(launcher.plan, repetitions=repetitions)
    runner = launcher.create_runner("accept")
    if responses.run_id == launcher.run_id:  # it is resumed, and its finished trials count too
        for trial in runner.trials:
            if recorded_trial := responses.recording.get(trial.case_id, {}).get(trial.repetition):
                recorder.recording.setdefault(trial.case_id, {})[trial.repetition] = recorded_trial

    buffer = TrialBuffer(launcher.rerun_cases)
    try:
        run = runner.run()
        rerun = buffer if can_vary else None
        baseline = accept(plan, run, rerun, reason, full_plan.repetitions, has_adaptive_repetitions)
    except BaseException as error:
        recording = merge_recordings(recorder.source, recorder.recording)
        save_recent_responses(path, replace(responses, run_id=launcher.run_id, recording=recording))
        if isinstance(error, BaselineError) and recorder.reused_response_count:
            hint = "It reused earlier model responses. To request new ones, accept with --all."
            raise BaselineError(f"{error}\n{hint}") from None
        raise
    save_recent_responses(path, RecentResponses())
    return replace(
        AcceptResult.from_baseline(path, baseline, full_plan.vote, run),
        extra_trials=buffer.trials,
        notes=[f"It stopped adding rounds early. {buffer.stop_error}"] if buffer.stop_error else [],
        extra_usd=launcher.rerun_spend_usd,
        reused_response_count=recorder.reused_response_count,
    )


def _update_recording(
    launcher: Launcher, plan: AcceptPlan, replay: Replay, recorder: Recorder
) -> str:
    """Write the recording of the new baseline, and return a sentence on what it lacks, if any."""
    path = get_recording_path(plan.suite.path)
    if not launcher.plan.can_record:
        path.unlink(missing_ok=True)
        return ""
    baseline = read_baseline(plan.suite.path)
    assert baseline
    too_large_note = f"The suite is not recorded, as its recording would exceed {MAX_SIZE_MB} MB."
    recording = read_recording(path, baseline)
    if recording is None and len(plan.ids) < len(baseline.cases):
        return too_large_note
    recording = recording or {}
    previous_cases = plan.previous.cases if plan.previous else {}
    for case_id, trials in replay.recording.items():
        if (
            case_id in baseline.cases
            and baseline.cases[case_id].results == previous_cases[case_id].results
        ):
            recording.setdefault(case_id, trials)

    # A replay has the latency of its responses, which this rule compares with the baseline's.
    has_same_latency = plan.suite.rules.max_latency_increase is None or (
        plan.previous and plan.previous.p50_latency_s == baseline.p50_latency_s
    )
    unrecorded_ids = []
    for case_id in plan.ids:
        result, old_trials = baseline.cases[case_id], recording.pop(case_id, {})
        # Any later trials are retries of suspicious cases, which the baseline does not count.
        new_trials = dict(sorted(recorder.recording.get(case_id, {}).items())[: result.trials])
        is_unchanged = case_id in replay.unaffected and bool(old_trials)
        if is_unchanged and has_same_latency and _get_models(old_trials) == _get_models(new_trials):
            recording[case_id] = old_trials
        elif len(new_trials) >= min(result.trials, launcher.plan.repetitions) and not result.errors:
            recording[case_id] = new_trials
        else:
            unrecorded_ids.append(case_id)

    if not recording:
        path.unlink(missing_ok=True)
    elif not write_recording(path, recording, baseline):
        return too_large_note
    elif unrecorded_ids:
        return (
            f"The recording lacks {format_count(len(unrecorded_ids), 'case')}, which every check "
            f"will run live: {format_list(unrecorded_ids)}."
        )
    return ""


def _get_models(trials: dict[int, RecordedTrial]) -> set[str | None]:
    """Return the ids of the models that answered the trials' requests."""
    return {response.get("model") for trial in trials.values() for _, response in trial.exchanges}


def _exclude_skipped_judges(full_plan: Plan, options: RunOptions) -> RunOptions:
    """Return `options`, with `judges=False` extended to `must_pass` cases by listing the scorers.

    A baseline records a scorer either for every case or for none.
    """
    if options.get("judges") is not False or len(full_plan.judges) == len(full_plan.scorers):
        return options
    plan = full_plan.apply_selection({"scorers": options.get("scorers")})
    scorer_names = [scorer.name for scorer in plan.scorers if scorer not in plan.judges]
    return options | {"scorers": scorer_names}


def _is_baseline_outdated(plan: Plan) -> bool:
    """Return whether the last check's verdict was "outdated", with no `accept` since."""
    for stored_run in reversed(list_stored_runs(plan.name, plan.directory)):
        if stored_run.verdict or stored_run.run.purpose == "accept":
            return stored_run.verdict == "outdated"
    return False
