"""The result of blame, which is stored with a check. Field names are part of the stored format."""

from dataclasses import dataclass, field


@dataclass
class Edit:
    """One edit to a prompt, and the effect of reverting it.

    Attributes:
        line: The line number in the current text.
        before: The sentence in the baseline. Empty for an addition.
        after: The sentence in the current text. Empty for a deletion.
        tried: Number of broken cases that were run with this edit reverted.
        recovered: Number of those cases that recovered.
        text: Name of the task's text that has the edit, or the path of the file that contains it.
        broken_cases: Ids of the cases that this edit broke. Empty unless it is a cause.
    """

    line: int
    before: str
    after: str
    tried: int = 0
    recovered: int = 0
    text: str = "prompt"
    broken_cases: list[str] = field(default_factory=list)

    @property
    def location(self) -> str:
        """A phrase such as "line 3 of the prompt" or "line 3 of prompts/policy.md"."""
        is_file = "." in self.text or "/" in self.text
        return f"line {self.line} of {self.text if is_file else f'the {self.text}'}"


@dataclass
class Blame:
    """The edits to a prompt since the baseline, and which of them caused a regression.

    Attributes:
        summary: The conclusion, with one line for each cause if there are several.
        explained: Whether the causes account for at least 75% of the broken cases that were tried.
        edits: All edits. The causes come first, and then the most likely ones.
        broken: Ids of the cases that broke or, after a cost increase, of the most expensive cases.
        calls: Number of trials that blame ran.
        spent_usd: The cost of those trials, or None if it is unknown.
    """

    summary: str
    explained: bool = False
    edits: list[Edit] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)
    calls: int = 0
    spent_usd: float | None = None

    @property
    def causes(self) -> list[Edit]:
        """The edits that broke cases, the most harmful first."""
        causes = [edit for edit in self.edits if edit.broken_cases]
        # A check from an older version has no `broken_cases`. Its only cause is the first edit.
        return causes or (self.edits[:1] if self.explained else [])

    @property
    def unattributed_cases(self) -> list[str]:
        """Ids of the broken cases that are not among any edit's `broken_cases`."""
        attributed_ids = {case_id for edit in self.edits for case_id in edit.broken_cases}
        return [case_id for case_id in self.broken if case_id not in attributed_ids]

    @property
    def has_single_cause(self) -> bool:
        """Whether one edit alone explains the regression."""
        return self.explained and len(self.causes) == 1
