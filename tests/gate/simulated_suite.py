"""A suite simulated from per-case pass probabilities, to test the gate without the runner."""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import evalkit as ek
from evalkit.gate.accept import accept
from evalkit.gate.accept_plan import plan_accept
from evalkit.gate.gate_input import GateInput
from evalkit.gate.preflight import load_gate
from evalkit.gate.rules import parse_rules
from evalkit.gate.verdict import decide
from evalkit.records.run import RunRecord, ScoreRow, ScorerSetup, Setup, Trial, get_case_category

EXACT_SCORER_SETUP = ScorerSetup("exact-1", ["expected"], better="higher")
TONE_SCORER_SETUP = ScorerSetup(
    "tone-1", [], "judge-1", "Be kind.", {"warmth": {1: "cold", 5: "warm"}}, better="higher"
)


class SimulatedSuite:
    """Cases c0, c1..., assigned round-robin to categories k0, k1..., that pass by default.

    Attributes:
        case_behaviors: By case ID, a pass probability, "error", or a list of these. Each trial
            consumes one list item, and the case passes once the list is empty.
        tone_failure_ids: IDs of the cases that fail the `tone` scorer.
        trial_overrides: `Trial` fields to set on every trial that does not error.
        call_counts: Number of trials by case ID. `accept` and `check` reset it.
    """

    def __init__(self, case_count=100, category_count=5, kind="prompt", seed=0):
        self.cases = [
            {"id": f"c{index}", "input": f"text {index}", "expected": "yes"}
            | ({"category": f"k{index % category_count}"} if category_count else {})
            for index in range(case_count)
        ]
        self.setup = Setup(
            kind, "task-1", ["input"], {"exact": EXACT_SCORER_SETUP}, "model-1", "Be right."
        )
        self.baseline_path = Path("suite.baseline.jsonl")
        self.rng = random.Random(seed)
        self.case_behaviors = {}
        self.tone_failure_ids = set()
        self.trial_overrides = {}
        self.call_counts = Counter()

    def get_category_case_ids(self, category):
        return [case["id"] for case in self.cases if case["category"] == category]

    def set_behavior(self, ids, behavior):
        """Set the behavior of the cases in `ids`, each a case ID or a case index."""
        ids = [f"c{case_id}" if isinstance(case_id, int) else case_id for case_id in ids]
        self.case_behaviors |= {
            case_id: list(behavior) if isinstance(behavior, list) else behavior for case_id in ids
        }

    def edit_prompt(self, prompt="Be wrong."):
        self.setup = replace(self.setup, prompt=prompt, fingerprint=prompt)

    def set_scorers(self, **scorers):
        self.setup = replace(self.setup, scorers=scorers)

    def rerun(self, ids, scorers=None):
        cases = {case["id"]: case for case in self.cases}
        return [
            self._simulate_trial(cases[case_id], scorers or self.setup.scorers) for case_id in ids
        ]

    def run(self, repetitions=1, ids=None, setup=None, **fields):
        setup = setup or self.setup
        cases = [dict(case) for case in self.cases if ids is None or case["id"] in ids]
        trials = self.rerun(
            [case["id"] for case in cases for _ in range(repetitions)], setup.scorers
        )
        record = RunRecord(
            "r", "suite", "default", setup, cases, trials, repetitions, complete=True
        )
        return replace(record, **fields)

    def build_gate_input(self, ids=None, scorers=None, **rules):
        checks = {case["id"]: list(self.setup.scorers) for case in self.cases}
        selected = {
            case_id: scorers or names
            for case_id, names in checks.items()
            if case_id in (ids or checks)
        }
        return GateInput(
            self.baseline_path, self.cases, self.setup, parse_rules(rules), checks, selected
        )

    def build_accept_plan(self, measure_all=False, **options):
        return plan_accept(self.build_gate_input(**options), measure_all)

    def accept(self, reason=None, repetitions=5, **options):
        self.call_counts.clear()
        plan = self.build_accept_plan(**options)
        setup = plan.suite.selected_setup
        run = self.run(repetitions, set(plan.ids), setup) if plan.ids else None
        return accept(plan, run, self._build_rerun_callback(), reason)

    def build_gate(self, base=None, **options):
        return load_gate(self.build_gate_input(**options), base)

    def check(self, repetitions=1, vote="majority", judge=None, **options):
        self.call_counts.clear()
        gate = self.build_gate(**options)
        setup = gate.suite.selected_setup
        run = self.run(repetitions, gate.suite.selected_scorer_names, setup, vote=vote)
        return decide(gate, run, self._build_rerun_callback(setup.scorers), judge)

    def _build_rerun_callback(self, scorers=None):
        return None if self.setup.kind == "recorded" else lambda ids: self.rerun(ids, scorers)

    def _simulate_trial(self, case, scorers):
        case_id = case["id"]
        self.call_counts[case_id] += 1
        trial = Trial(
            "r", "suite", "default", case_id, get_case_category(case), 1, input=case["input"]
        )
        behavior = self.case_behaviors.get(case_id, 1)
        if isinstance(behavior, list):
            behavior = behavior.pop(0) if behavior else 1
        if behavior == "error":
            return replace(trial, error="ValueError: boom")
        is_correct = self.rng.random() < behavior
        is_warm = case_id not in self.tone_failure_ids
        rows = [
            ScoreRow("exact", float(is_correct), is_correct, "" if is_correct else "expected yes"),
            ScoreRow("tone", 5.0 if is_warm else 1.0, is_warm, ""),
            ScoreRow("tone.warmth", 5.0 if is_warm else 1.0, None, ""),
        ]
        scores = [row for row in rows if row.scorer.split(".")[0] in scorers]
        status = "fail" if any(row.passed is False for row in scores) else "pass"
        return replace(
            trial,
            status=status,
            output="yes" if is_correct else "no",
            scores=scores,
            **self.trial_overrides,
        )


def build_accepted_suite(*arguments, **options):
    suite = SimulatedSuite(*arguments, **options)
    suite.accept()
    return suite


def join_reasons_and_notes(check):
    return " ".join(check.reasons + ek.Check(check).notes)
