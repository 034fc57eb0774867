"""The `check` workflow: replay the recording, run the cases, and apply the gate."""

import random
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace

from evalkit._utils.placeholder_keys import use_placeholder_keys
from evalkit._utils.text import compute_digest, format_count
from evalkit.errors import BaselineError, RunStopped
from evalkit.gate.baseline_file import get_baseline_path, read_setup
from evalkit.gate.commands import format_suite_argument
from evalkit.gate.decision import Caveat, Decision, RuleOutcome
from evalkit.gate.evidence import TrialBuffer
from evalkit.gate.preflight import Gate, load_gate
from evalkit.gate.recent_responses import RecentResponses, save_recent_responses
from evalkit.gate.rules import Rules
from evalkit.gate.sampling import describe_sample, run_sample
from evalkit.gate.stored_checks import load_decision, save_decision
from evalkit.gate.verdict import decide
from evalkit.labels import evaluate_agreement_rule
from evalkit.records.run import RunRecord
from evalkit.records.totals import sum_spend_usd
from evalkit.results.check import Check
from evalkit.runner.launch import Launcher
from evalkit.runner.options import RunOptions, validate_run_options
from evalkit.runner.plan import Plan
from evalkit.runner.recorder import Recording
from evalkit.runner.runner import Runner
from evalkit.storage.history import list_stored_runs
from evalkit.storage.store import Store
from evalkit.suite.edited_files import require_current_files
from evalkit.suite.gating import (
    build_gate_input,
    can_results_vary,
    select_cases,
)
from evalkit.suite.replay import Replay, create_recorder, replay_recording


def run_check(
    full_plan: Plan,
    rules: Rules,
    options: RunOptions,
    *,
    base_ref: str | None,
    sample_size: int | None,
    affected_only: bool,
) -> Check:
    """Run the selected cases, apply the gate and store its decision. See `Suite.check`."""
    validate_run_options(options, unsupported=["resume"] if sample_size else [])
    launcher = Launcher(full_plan, options, cache=False)
    try:
        require_current_files(full_plan)
        gate = load_gate(build_gate_input(launcher.full_plan, launcher.plan, rules), base_ref)
    except BaselineError as error:
        return Check.from_error(full_plan.name, str(error))
    responses = RecentResponses(launcher.run_id)
    replay = Replay()
    if affected_only:
        replay = replay_recording(launcher, gate.suite.path, gate.baseline and gate.full_baseline)
        if gate.baseline:
            replay.retest_flaky_must_pass_cases(launcher.plan.cases, gate.baseline)

    check_run = _CheckRun(launcher, gate, replay)
    # An app may be executed again, and needs no real key unless a request has changed.
    needs_placeholder = replay.unaffected and not replay.differences and gate.suite.setup.is_app
    with use_placeholder_keys(full_plan.directory) if needs_placeholder else nullcontext():
        decision = check_run.decide(sample_size)
    decision.suite_argument = format_suite_argument(gate.suite.file)
    decision.aside_usd = max(launcher.rerun_spend_usd - sum_spend_usd(decision.retries), 0.0)
    if options.get("resume") and full_plan.task.kind == "http" and decision.verdict == "pass":
        sentence = "It was resumed, and the server may have been redeployed in between."
        decision.caveats.append(Caveat("it was resumed", sentence))
    live_recording = check_run.get_live_recording()
    if affected_only:
        affected_ids = [
            key for key in gate.suite.selected_scorer_names if key not in replay.unaffected
        ]
        decision.affected_case_ids = affected_ids
        diff = decision.diff
        if replay.differences and diff and diff.before.model == diff.after.model:
            diff.drift = None  # the replay has shown that the task changed
        notes = replay.explain_affected_cases(affected_ids)
        decision.replay_summary = [replay.summarize_cause()] if affected_ids else []
        recordable_ids = [
            key
            for key in live_recording
            if key not in replay.retested_ids and not replay.has_varying_request(key)
        ]
        if recordable_ids and not replay.disabled_reason and decision.verdict == "pass":
            command = gate.suite.format_accept_command()
            decision.replay_summary.append(f"{command} would make later checks free.")
            notes.append(
                f"After {command}, later checks would replay "
                f"{format_count(len(recordable_ids), 'more case')} for free, unless a request "
                "differs in every run, as it does with a date in the prompt."
            )
        decision.notes[:0] = notes
    save_decision(decision)
    if not launcher.options["cache"]:  # a cached response may be of any age
        responses.recording = live_recording
    save_recent_responses(gate.suite.path, responses)
    return Check(decision, launcher)


class _CheckRun:
    """A check's stored run, which grows as a sampled check asks for more cases.

    It has trials of the unaffected cases too, which are served from the recording.
    """

    def __init__(self, launcher: Launcher, gate: Gate, replay: Replay) -> None:
        plan = launcher.plan
        self._launcher = launcher
        self._gate = gate
        self._replay = replay
        self._recorder = create_recorder(
            launcher, replay.select_trials(plan.cases, plan.repetitions)
        )
        self._selected_plan = replace(plan, recorder=self._recorder)
        self._runner: Runner | None = None

    def decide(self, sample_size: int | None) -> Decision:
        """Run the cases, or a sample of them, and apply the gate's rules."""
        launcher = self._launcher
        full_gate = gate = replace(self._gate, replayed_ids=frozenset(self._replay.unaffected))
        rerun = TrialBuffer(launcher.rerun_cases) if can_results_vary(launcher.plan) else None
        try:
            if sample_size is None:
                run = self._run_cases(gate.suite.selected_scorer_names)
            else:
                gate, run = run_sample(gate, sample_size, self._run_cases, rerun, random.Random())
        except RunStopped as error:
            if self._runner is None:
                raise
            decision = decide(gate, self._runner.record, None)
            decision.outcomes.insert(0, RuleOutcome("complete", "undecided", str(error)))
            return decision
        # An app that is not deterministic may differ only now, from the trial that it replayed.
        self._replay.add_differences(self._recorder.differences)
        gate = replace(gate, replayed_ids=frozenset(self._replay.unaffected))
        min_agreement = gate.suite.rules.min_judge_agreement or 0.0
        decision = decide(
            gate, run, rerun, lambda record: evaluate_agreement_rule(record, min_agreement)
        )
        if gate.suite is not full_gate.suite and decision.verdict == "pass":
            decision.caveats.append(Caveat("", describe_sample(gate, full_gate)))
        return decision

    def get_live_recording(self) -> Recording:
        """Return the replayable trials of the cases that were not served from the recording."""
        trials_by_case = self._recorder.recording.items()
        return {key: trials for key, trials in trials_by_case if key not in self._recorder.source}

    def _run_cases(self, case_ids: Collection[str]) -> RunRecord:
        """Replace the stored run with a run of `case_ids`, reusing the trials that it has."""
        launcher = self._launcher
        launcher.plan = select_cases(self._selected_plan, case_ids)
        if self._runner:
            with Store() as store:
                store.delete_run(launcher.run_id)
            self._runner = launcher.create_runner("check", self._runner.trials)
        else:
            self._runner = self._create_first_runner()
        if launcher.rerun_spend_usd:  # it was stored with the deleted run
            with Store() as store:
                store.add_extra_spend(self._runner.record, launcher.rerun_spend_usd)
        return self._runner.run()

    def _create_first_runner(self) -> Runner:
        """Create a runner that copies the replay's trials, unless it must execute them again.

        It must if an app has changed, because extracting its prompt takes every case's requests.
        """
        launcher, baseline = self._launcher, self._gate.baseline
        selection = self._recorder.source
        has_affected_cases = len(selection) < len(launcher.plan.cases)
        if baseline is None or (baseline.setup.is_app and has_affected_cases):
            return launcher.create_runner("check")
        replayed_trials = [
            self._replay.trials[trial] for trials in selection.values() for trial in trials.values()
        ]
        runner = launcher.create_runner("check", replayed_trials)
        if baseline.setup.is_app:
            runner.record.setup = replace(runner.record.setup, templates=baseline.setup.templates)
        return runner


def load_last_failed_check(full_plan: Plan, rules: Rules, options: RunOptions) -> Check | None:
    """Load the suite's last check, if it regressed and can still be used for blame.

    Returns:
        The check, or None if the cases, task, scorers or baseline prompt have changed since, or
        if its run did not capture the app's prompt.
    """
    launcher = Launcher(full_plan, options)
    plan = launcher.plan
    checks = [stored for stored in list_stored_runs(plan.name, plan.directory) if stored.verdict]
    if not checks or checks[-1].verdict != "regressed" or not rules.baseline:
        return None
    run = checks[-1].run
    if run.dataset_hash != compute_digest(plan.cases) or run.setup != plan.setup:
        return None
    decision = load_decision(run.id)
    baseline_setup = read_setup(get_baseline_path(plan.directory, plan.name))
    if (
        decision is None
        or baseline_setup is None
        or decision.baseline_texts != baseline_setup.texts
    ):
        return None
    launcher.run_id = run.id  # the spend of blame is stored with the check
    return None if decision.run.is_missing_instructions else Check(decision, launcher)
