"""The gate's input: a suite, and the part of it that is selected to run."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from evalkit.gate.baseline import ScorerNamesByCase, select_scorers
from evalkit.gate.commands import format_command, format_suite_argument
from evalkit.gate.rules import Rules
from evalkit.records.run import Setup, Vote


@dataclass(frozen=True)
class GateInput:
    """A full suite, and the cases and scorers of it that are selected to run.

    Attributes:
        path: Path of the suite's baseline.
        cases: All cases.
        setup: The task and all scorers.
        rules: The rules to apply.
        scorer_names_by_case: Names of each case's scorers, by case id.
        selected_scorer_names: The same, for the selected cases and scorers only.
        file: The suite file, or None for a suite that is defined in Python.
        is_variant: Whether an option overrides the suite's model or prompt.
        vote: How a case's trials are combined.
        name: Name of the suite.
        complete_categories: For a sample, the categories of which every case is selected.
    """

    path: Path
    cases: list[dict[str, Any]]
    setup: Setup
    rules: Rules
    scorer_names_by_case: ScorerNamesByCase
    selected_scorer_names: ScorerNamesByCase
    file: Path | None = None
    is_variant: bool = False
    vote: Vote = "majority"
    name: str = ""
    complete_categories: frozenset[str] | None = None

    @property
    def requires_recorded_gains(self) -> bool:
        """Whether an improvement must be recorded in the baseline."""
        return self.rules.ratchet and not self.is_variant

    @cached_property
    def selected_cases(self) -> list[dict[str, Any]]:
        """The cases that are selected."""
        return [case for case in self.cases if case["id"] in self.selected_scorer_names]

    @cached_property
    def selected_setup(self) -> Setup:
        """The task, with the scorers that apply to any selected case."""
        return select_scorers(self.setup, set[str]().union(*self.selected_scorer_names.values()))

    @cached_property
    def is_full_selection(self) -> bool:
        """Whether every case and scorer is selected."""
        return self.selected_scorer_names == self.scorer_names_by_case

    def format_accept_command(self, measure_all: bool = False) -> str:
        """Format the command that records a new baseline, or that measures every case again."""
        return format_command("accept", format_suite_argument(self.file), all=measure_all)
