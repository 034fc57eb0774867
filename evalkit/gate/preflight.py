"""Loading and validation of the baseline, before a check makes any call."""

from dataclasses import dataclass

from evalkit.errors import BaselineError
from evalkit.gate.baseline import Baseline, list_stale_reasons, select_scorers
from evalkit.gate.baseline_file import read_baseline
from evalkit.gate.baseline_history import require_own_baseline
from evalkit.gate.gate_input import GateInput
from evalkit.gate.suite_version import SuiteVersion, read_version_at


@dataclass(frozen=True)
class Gate:
    """A suite, with a baseline that is known not to be stale.

    Attributes:
        suite: The suite.
        baseline: The baseline of the selected cases and scorers. None if the rules turn it off.
        full_baseline: The full baseline, even if the rules turn it off.
        base: The suite at the git ref of `--base`.
        replayed_ids: Ids of the cases that keep their baseline results.
    """

    suite: GateInput
    baseline: Baseline | None = None
    full_baseline: Baseline | None = None
    base: SuiteVersion | None = None
    replayed_ids: frozenset[str] = frozenset()


def load_gate(suite: GateInput, base_ref: str | None = None) -> Gate:
    """Read the suite's baseline, and its version at the git ref `base_ref` if there is one.

    Raises:
        BaselineError: If the baseline is missing or stale, or `base_ref` cannot be read.
    """
    stored = read_baseline(suite.path)
    base = None if base_ref is None else read_version_at(base_ref, suite, stored)
    if not suite.rules.baseline:
        return Gate(suite, None, stored, base)
    require_own_baseline(suite)
    if stored is None:
        raise BaselineError(
            f"There is no baseline at {suite.path}. Run {suite.format_accept_command()} to record "
            "one, or check with --no-baseline --min-pass-rate RATE."
        )
    # Unselected cases and scorers count too. Otherwise only the next full check would fail.
    scorer_names = suite.setup.scorers.keys() - _find_exempt_scorers(stored, suite)
    if problems := list_stale_reasons(
        stored, suite.cases, select_scorers(suite.setup, scorer_names)
    ):
        raise BaselineError(
            f"The baseline {suite.path} is stale: {'; '.join(problems)}. If that is intended, "
            f"run {suite.format_accept_command()} and commit the result."
        )
    baseline = (
        stored if suite.is_full_selection else stored.select_subset(suite.selected_scorer_names)
    )
    return Gate(suite, baseline, stored, base)


def _find_exempt_scorers(stored: Baseline, suite: GateInput) -> set[str]:
    """Return the scorers that both `accept` and this check were told to skip."""
    if suite.is_full_selection:
        return set()
    skipped_names = suite.setup.scorers.keys() - stored.setup.scorers.keys()
    if not stored.is_format_1:  # format 1 has no `skipped`
        skipped_names &= set(stored.skipped)
    # `must_pass` cases keep their judges, and need no baseline for that.
    unmarked_ids = (case["id"] for case in suite.selected_cases if not case.get("must_pass"))
    return skipped_names - {
        name for key in unmarked_ids for name in suite.selected_scorer_names[key]
    }
