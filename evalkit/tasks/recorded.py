"""The task whose outputs are already in a column of the cases."""

from collections.abc import Collection, Sequence
from typing import Any, Self

from evalkit.cases import Case, normalize_column_name
from evalkit.errors import ConfigError, format_suggestion
from evalkit.pipeline.context import TrialContext
from evalkit.tasks.task import Task


class Recorded(Task):
    """A task that returns existing outputs, so that they can be scored without a model call.

    Args:
        column: Name of the column that holds the outputs. A blank cell is an empty output.

    Attributes:
        column: The normalized name of that column.

    Examples:
        >>> cases = [{"input": "2 + 2", "answer": "4", "expected": "4"}]
        >>> ek.Suite(cases, ek.Recorded("answer"), [ek.exact()]).run(progress=False).pass_rate
        1.0
    """

    kind = "recorded"
    concurrency = 64

    def __init__(self, column: str = "output") -> None:
        self.column = normalize_column_name(column)

    def __repr__(self) -> str:
        return f"Recorded({self.column!r})"

    def bind(self, cases: Sequence[Case], column_names: Collection[str], has_fixture: bool) -> Self:
        """Check that the cases have the output column.

        Args:
            cases: Unused.
            column_names: Names of the cases' columns.
            has_fixture: Unused.

        Returns:
            This task.

        Raises:
            ConfigError: If the column is missing, or the task was given a prompt or a model.
        """
        if self.prompt is not None or self.model is not None:
            raise ConfigError("Recorded outputs already exist, so they take no prompt or model.")
        if self.column not in column_names:
            suggestion = format_suggestion(self.column, column_names)
            raise ConfigError(f"The cases have no column {self.column!r} of outputs. {suggestion}")
        return self

    async def execute(self, case: Case, context: TrialContext) -> Any:
        """Read the output of one case.

        Args:
            case: The case's values, by column.
            context: Unused.

        Returns:
            The value in the output column, or "" if it is blank.
        """
        output = case.get(self.column)
        return "" if output is None else output

    def get_fingerprint_data(self) -> Any:
        """Return the input of the task's fingerprint.

        Returns:
            The name of the output column.
        """
        return self.column
