"""The format-independent summary of a result: its headline, metrics, tables, cases and caveats.

Every output format renders a `Summary` and computes nothing itself, so that formats cannot
disagree or omit a caveat.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

from evalkit._utils.redaction import register_dotenv_secrets
from evalkit._utils.text import format_count, format_list, truncate_line
from evalkit._utils.units import format_usd
from evalkit.display.markup import render_macro
from evalkit.gate.baseline import build_baseline_from_run
from evalkit.gate.changes import REGRESSED_STANDINGS, CaseChange, Diff, Standing
from evalkit.gate.commands import COMMAND_PATTERN
from evalkit.gate.decision import Caveat, Decision, RuleOutcome, Verdict
from evalkit.gate.diff import build_case_changes
from evalkit.records.blame import Blame
from evalkit.records.run import (
    DEFAULT_VARIANT,
    NO_VOTE_WARNING,
    RunRecord,
    group_by_case,
    has_only_numeric_scores,
)
from evalkit.records.totals import add_extra_spend, compute_run_totals
from evalkit.reporting.flakiness import describe_flakiness
from evalkit.reporting.metrics import (
    Breakdown,
    Metric,
    apply_rate_changes,
    build_category_breakdown,
    build_headline_metrics,
    build_replay_metric,
    build_score_breakdown,
    format_spend_notes,
)
from evalkit.reporting.next_steps import list_next_steps

DisplayStatus = Literal["pass", "caution", "regressed", "invalid", "outdated", "none"]

_STANDING_RANKS = {standing: rank for rank, standing in enumerate(get_args(Standing))}
_CHANGED_STANDINGS: tuple[Standing, ...] = (
    *REGRESSED_STANDINGS,
    "errored",
    "flaky",
    "fixed",
    "now passing",
)
_MAX_HEADLINE_CAVEATS = 6
_MAX_HEADLINE_CATEGORIES = 2


@dataclass
class Summary:
    """The content that every output format shows about a run or a check.

    Attributes:
        run: The run.
        diff: Its comparison with a baseline or an earlier run, or None if there is none.
        decision: The gate's decision, or None if the run was not gated.
        extra_usd: US dollars spent in addition to the run's trials, such as on retries and blame.
    """

    run: RunRecord
    diff: Diff | None = None
    decision: Decision | None = None
    extra_usd: float = 0.0

    def __post_init__(self) -> None:
        register_dotenv_secrets(self.run.dir)  # so that every format redacts current credentials

    @classmethod
    def from_decision(cls, decision: Decision) -> "Summary":
        """Create the summary of a check.

        Args:
            decision: The gate's decision.

        Returns:
            The summary of the decision's run, comparison and verdict. Its changes in the pass rate
            are the gate's estimates, so that they agree with the verdict.
        """
        diff = decision.diff and apply_rate_changes(decision.diff, decision.rate_changes)
        return cls(decision.run, diff, decision, decision.extra_usd)

    @cached_property
    def totals(self) -> dict[str, Any]:
        """The run's counts, cost and latency, with `extra_usd` included in its spend."""
        return add_extra_spend(self.extra_usd, compute_run_totals(self.run))

    @property
    def suite(self) -> str:
        """The suite's name."""
        return self.run.suite

    @property
    def subtitle_parts(self) -> list[str]:
        """The variant's name unless it is the default, and the model's name if it is known."""
        variant = self.run.variant if self.run.variant != DEFAULT_VARIANT else None
        return [part for part in (variant, self.totals["model"]) if part]

    @property
    def verdict(self) -> Verdict | None:
        """The gate's verdict, or None if the run was not gated."""
        return self.decision.verdict if self.decision else None

    @property
    def display_status(self) -> DisplayStatus:
        """The status that selects the headline's icon and color.

        It is the verdict, or "none" without one. It is "caution" for a pass with any caveat, and
        for an ungated run with a caveat in its headline.
        """
        if self.verdict is None:
            return "caution" if any(caveat.label for caveat in self.caveats) else "none"
        return "caution" if self.verdict == "pass" and self.caveats else self.verdict

    @property
    def pass_count_text(self) -> str:
        """The pass count as text, such as "23 of 25 cases passed"."""
        return f"{self.totals['passed']:,} of {format_count(self.totals['cases'], 'case')} passed"

    @property
    def headline(self) -> str:
        """The verdict as text, or else the pass count, followed by the caveats' labels."""
        outcome = _describe_verdict(self.decision) if self.decision else self.pass_count_text
        labels = [caveat.label for caveat in self.caveats if caveat.label]
        if not labels:
            return outcome
        conjunction = ", but" if self.verdict in ("pass", None) else ". Also,"
        return f"{outcome}{conjunction} {format_list(labels, _MAX_HEADLINE_CAVEATS)}"

    @property
    def reasons(self) -> list[RuleOutcome]:
        """The rule outcomes that kept the check from passing. Empty for an ungated run."""
        outcomes = self.decision.deciding_outcomes if self.decision else []
        return [outcome for outcome in outcomes if outcome.rule != "ratchet"]  # a next step

    @property
    def next_steps(self) -> list[str]:
        """The actions that resolve the verdict or its caveats. Commands are between backticks."""
        if self.verdict == "pass" and self.caveats:
            return ["Review the warnings above before you merge. They do not block."]
        return list_next_steps(self.decision) if self.decision else []

    @property
    def next_step_parts(self) -> list[list[str]]:
        """Each of `next_steps` as a list of parts, with a command at every odd index."""
        return [COMMAND_PATTERN.split(step) for step in self.next_steps]

    @cached_property
    def caveats(self) -> list[Caveat]:
        """The limitations of the result, such as errors or model drift. A format must show all."""
        caveats = list(self.decision.caveats) if self.decision else []
        caveats += self._build_run_caveats()
        if self.diff and self.diff.drift:
            is_model_changed = self.diff.before.model != self.diff.after.model
            caveats.append(Caveat("the model changed" if is_model_changed else "", self.diff.drift))
        return caveats

    def _build_run_caveats(self) -> list[Caveat]:
        """Build the caveats about the run itself, except those that `reasons` already reports."""
        run = self.run
        reported_rules = {outcome.rule for outcome in self.reasons}
        caveats = []
        if run.id and not run.complete and "complete" not in reported_rules:
            trial_count = format_count(len(run.trials), "trial")
            progress = f"after {trial_count} of {run.planned_trial_count:,}"
            sentence = f"Stopped {progress}, so the run is incomplete. {run.stopped or ''}"
            caveats.append(Caveat(f"it stopped {progress}", sentence.strip()))
        caveats += self._build_cost_caveats()
        error_counts = Counter(
            truncate_line(trial.error or "", 300) for trial in run.trials if trial.status == "error"
        )
        if error_counts and "max_errors" not in reported_rules:
            caveats.append(_build_error_caveat(error_counts))
        if self.decision is None and run.is_subset:
            caveats.append(Caveat("", "This run covers only some of the suite's cases or scorers."))
        if "scorers" not in reported_rules and has_only_numeric_scores(run.trials):
            label = "" if self.decision else "no scorer said pass or fail"
            caveats.append(Caveat(label, NO_VOTE_WARNING))
        return caveats

    def _build_cost_caveats(self) -> list[Caveat]:
        """Build the caveats about spend that the reported cost may not include."""
        caveats = []
        if request_count := self.run.losses.maybe_billed_requests:
            max_cost_usd = self.totals["maybe_billed_usd"]
            upper_bound = f", for up to {format_usd(max_cost_usd)}" if max_cost_usd else ""
            sentence = (
                f"{format_count(request_count, 'request')} went unanswered after being sent, "
                f"and may be billed{upper_bound}."
            )
            caveats.append(Caveat("", sentence))
        if trial_count := self.run.losses.partial_trials:
            sentence = (
                f"The cost of {format_count(trial_count, 'trial')} may be partial: a model was "
                "called from a thread or task that belongs to no trial, or a reply timed out, "
                "broke off, was left unread or has an item with no price."
            )
            caveats.append(Caveat("its cost may be partial", sentence))
        return caveats

    @property
    def case_change_notes(self) -> list[str]:
        """One sentence per type of change, such as "Broken (2 cases): a and b."."""
        if not self.diff:
            return []
        notes = []
        for standing in _CHANGED_STANDINGS:
            if case_ids := [case.case_id for case in self.get_cases_by_standing(standing)]:
                case_count = format_count(len(case_ids), "case")
                notes.append(f"{standing.capitalize()} ({case_count}): {format_list(case_ids, 8)}.")
        ids_by_cause: dict[str, list[str]] = {}
        for case_id, cause in self.flakiness_causes.items():
            ids_by_cause.setdefault(cause, []).append(case_id)
        return notes + [
            f"{format_list(case_ids, 8)} {'is' if len(case_ids) == 1 else 'are'} flaky: {cause}."
            for cause, case_ids in ids_by_cause.items()
        ]

    @cached_property
    def flakiness_causes(self) -> dict[str, str]:
        """For each flaky case's id, a phrase that says whether its outputs or a scorer varied."""
        if not (self.decision and (cases := self.get_cases_by_standing("flaky"))):
            return {}
        trials = group_by_case(self.run.trials + self.decision.retries)
        return {case.case_id: describe_flakiness(case, trials[case.case_id]) for case in cases}

    @property
    def notes(self) -> list[str]:
        """Sentences on what was not compared and, for a check, what changed and was detectable."""
        if self.decision:
            return self.case_change_notes + self.missing_category_notes + self.decision.notes
        return self.missing_category_notes + (self.diff.notes if self.diff else [])

    @cached_property
    def missing_category_notes(self) -> list[str]:
        """One sentence that names the categories absent from `category_breakdown`, if any are."""
        listed_names = {row.name for row in self.category_breakdown.rows}
        if not listed_names:
            return []
        results = self.diff.cases if self.diff else self.run.trials
        missing_names = sorted({result.category for result in results} - listed_names)
        if not missing_names:
            return []
        return [
            "Left out of the categories, as every case in them errored, is new or was edited: "
            f"{format_list(missing_names, 12)}."
        ]

    @property
    def blame(self) -> Blame | None:
        """The prompt edits that blame ranked, or None if blame was not run."""
        return self.decision.blame if self.decision else None

    @property
    def metrics(self) -> list[Metric]:
        """The pass rate, its change or interval, the cost, the latency and any replay."""
        metrics = build_headline_metrics(self.run, self.totals, self.diff)
        if metrics and self.decision and self.decision.affected_case_ids is not None:
            metrics.append(build_replay_metric(self.run, self.decision.affected_case_ids))
        return metrics

    @property
    def detection_limit(self) -> str:
        """A short sentence that states the detectable drop, or "" if the gate tested no rate."""
        if self.decision and (drop := self.decision.detectable_drop):
            return f"Detectable drop: {100 * drop:.1f} points."
        is_tested = self.decision and any(not row.category for row in self.decision.rate_changes)
        return "Detectable drop: none. Add cases." if is_tested else ""

    @property
    def spend_notes(self) -> list[str]:
        """Phrases on the amount spent, and the effect of the cache, discounts and retries."""
        return format_spend_notes(self.totals)

    @cached_property
    def category_breakdown(self) -> Breakdown:
        """The table by category: blocking categories first, then the worst."""
        return build_category_breakdown(self.run, self.diff, self._blocking_categories)

    @cached_property
    def changed_category_breakdown(self) -> Breakdown:
        """The categories that block, changed significantly, or have a broken or fixed case."""
        rows = [
            row
            for row in self.category_breakdown.rows
            if row.is_blocking
            or row.trend != "unclear"
            or any(map(row.raw_values.get, ("broken", "fixed")))
        ]
        return replace(self.category_breakdown, rows=rows)

    @cached_property
    def score_breakdown(self) -> Breakdown:
        """The table of each scorer and score, before and after. It is empty without a `diff`."""
        blocking_scores = {outcome.score for outcome in self._failed_outcomes if outcome.score}
        return build_score_breakdown(self.diff, blocking_scores)

    @cached_property
    def cases(self) -> list[CaseChange]:
        """Every case's result, most severe first.

        Blocking cases come first, starting with those in a blocking category. Within each of these
        groups, cases are ordered by standing.
        """
        if self.diff:
            cases = self.diff.cases
        else:
            cases = build_case_changes(self.run, build_baseline_from_run(self.run, hashed=False))
        blocking_ids = {case_id for outcome in self._failed_outcomes for case_id in outcome.cases}
        cases = [
            replace(case, blocks=True) if not case.blocks and case.case_id in blocking_ids else case
            for case in cases
        ]
        return sorted(
            cases,
            key=lambda case: (
                not (case.blocks and case.category in self._blocking_categories),
                not case.blocks,
                _STANDING_RANKS[case.standing],
            ),
        )

    @cached_property
    def problem_cases(self) -> list[CaseChange]:
        """The cases that block, got worse or errored. Without a `diff`, also all that fail."""
        standings = {*REGRESSED_STANDINGS, "errored"}
        if not self.diff:
            standings.add("failing")
        return [case for case in self.cases if case.blocks or case.standing in standings]

    def get_cases_by_standing(self, standing: Standing) -> list[CaseChange]:
        """Return the cases that have a standing.

        Args:
            standing: The type of result, such as "broken", "flaky" or "fixed".

        Returns:
            The matching cases, in the order of `cases`.
        """
        return self._cases_by_standing.get(standing, [])

    @cached_property
    def _cases_by_standing(self) -> dict[Standing, list[CaseChange]]:
        groups: dict[Standing, list[CaseChange]] = {}
        for case in self.cases:
            groups.setdefault(case.standing, []).append(case)
        return groups

    @property
    def _failed_outcomes(self) -> list[RuleOutcome]:
        return [outcome for outcome in self.reasons if outcome.status == "failed"]

    @cached_property
    def _blocking_categories(self) -> set[str]:
        return {outcome.category for outcome in self._failed_outcomes if outcome.category}

    def _repr_html_(self) -> str:
        return render_macro("cards.html", "result", self)


def _build_error_caveat(error_counts: Counter[str]) -> Caveat:
    """Build the caveat that counts errored trials and quotes the most frequent error message."""
    label = f"{format_count(error_counts.total(), 'trial')} errored"
    message, _ = error_counts.most_common(1)[0]
    if len(error_counts) == 1:
        return Caveat(label, f"{label}. The error: {message}")
    return Caveat(label, f"{label}. The commonest of {len(error_counts):,} errors: {message}")


def _describe_verdict(decision: Decision) -> str:
    """Return the verdict as a phrase. For a regression, it names the scores and categories."""
    if decision.verdict == "pass":
        return "Passed"
    if decision.verdict == "invalid":
        return "No decision was possible"
    if decision.verdict == "outdated":
        if all(outcome.is_gain for outcome in decision.deciding_outcomes):
            return "Better than the baseline: record it"
        return "Results moved: review them, and record a new baseline"
    scores = dict.fromkeys(outcome.score for outcome in decision.deciding_outcomes if outcome.score)
    names = [f"“{truncate_line(score, 40)}”" for score in scores]
    categories = decision.regressed_categories
    if len(categories) > _MAX_HEADLINE_CATEGORIES:
        names.append(format_count(len(categories), "category", "categories"))
    else:
        names += [f"“{truncate_line(category, 40)}”" for category in categories]
    return f"Regressed in {format_list(names, 4)}" if names else "Regressed"
