"""Reading and validation of a judge's rubric."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evalkit.cases import find_yaml_key_line, read_text, read_yaml
from evalkit.errors import ConfigError, format_suggestion
from evalkit.templates.includes import IncludeLoader
from evalkit.templates.template import Template

Scale = Mapping[int, str] | Sequence[int]  # an anchor for each grade, or (lowest, highest)

_RUBRIC_KEYS = ("rubric", "criteria", "scale", "pass_at")
_DATA_FILE_SUFFIXES = (".yaml", ".yml", ".json")
_RUBRIC_FILE_SUFFIXES = (*_DATA_FILE_SUFFIXES, ".md", ".txt")
_MAX_GRADES_PER_SCALE = 101
_OUTPUT_FIELD_PATTERN = re.compile(r"\{\{\s*output\.([\w.\[\]-]+)\s*\}\}")


@dataclass(frozen=True)
class Rubric:
    """The standard that a judge grades against.

    Attributes:
        text: The grading instructions, as a Jinja template over the case's columns.
        criteria: For each criterion, the anchor (description) of each grade, which may be "".
            Empty for a pass/fail rubric. A `scale` without criteria is named "score".
        pass_at: Minimum total grade that passes. None for a pass/fail rubric.
        file_stem: Stem of the file that the rubric was read from, if any.
    """

    text: str
    criteria: dict[str, dict[int, str]]
    pass_at: float | None
    file_stem: str | None = None

    @property
    def anchors_text(self) -> str:
        """The range and anchors of each criterion, as they appear in the judge's prompt."""
        return "\n\n".join(
            f"{name}, from {min(scale)} to {max(scale)}"
            + "".join(f"\n{grade}: {anchor}" for grade, anchor in scale.items() if anchor)
            for name, scale in self.criteria.items()
        )


class RubricTemplate(Template):
    """A template in which `{{ output.answer }}` renders as the field's name, not its value.

    An interpolated value would let the output inject instructions into the rubric.

    Attributes:
        output_fields: Paths of the output fields that the template names.
    """

    def __init__(self, source: str, label: str) -> None:
        self.output_fields: list[str] = _OUTPUT_FIELD_PATTERN.findall(source)
        super().__init__(_OUTPUT_FIELD_PATTERN.sub(r"`output.\1`", source), label)


class _InvalidRubricError(Exception):
    """A validation error, with the keys that locate the invalid value in a rubric file."""

    def __init__(self, key_path: list[Any], message: str) -> None:
        super().__init__(message)
        self.key_path = key_path


def resolve_rubric_path(source: Any, directory: Path = Path()) -> Path | None:
    """Return the path that `source` names relative to `directory`, or None if it is not a path.

    A sentence may end in a file name, so a string with spaces is a path only if the file exists.
    """
    if isinstance(source, Path):
        return directory / source
    if isinstance(source, str) and source.lower().endswith(_RUBRIC_FILE_SUFFIXES):
        with suppress(OSError):  # the string is too long to be a path
            if len(source.split()) == 1 or (directory / source).is_file():
                return directory / source
    return None


def read_rubric(
    source: str | Path | Mapping[str, Any] | None, include_directory: Path, **overrides: Any
) -> Rubric:
    """Read and validate a rubric, and inline the files that it includes.

    Args:
        source: The rubric's text, its file, or a mapping with the keys of a rubric file.
        include_directory: Directory of the included files, unless `source` is a file.
        **overrides: Values of `criteria`, `scale` and `pass_at`. None keeps that of `source`.

    Raises:
        ConfigError: If the rubric is invalid. For a YAML or JSON file, it gives the line number.
    """
    path = resolve_rubric_path(source)
    content: Any = source
    if path:
        content = read_yaml(path) if path.suffix.lower() in _DATA_FILE_SUFFIXES else read_text(path)
        include_directory = path.parent
    definition = dict(content) if isinstance(content, Mapping) else {"rubric": content}
    definition |= {key: value for key, value in overrides.items() if value is not None}
    try:
        rubric = _parse_rubric(definition, path.stem if path else None)
    except _InvalidRubricError as error:
        location = str(path or "Rubric")
        if path and isinstance(content, Mapping):
            location += f", line {find_yaml_key_line(path, error.key_path)}"
        raise ConfigError(f"{location}: {error}") from None
    return _inline_includes(rubric, include_directory, str(path or "The rubric"))


def _inline_includes(rubric: Rubric, directory: Path, role: str) -> Rubric:
    """Replace each `{% include %}` with the file's text, so that labelling needs no files.

    Args:
        rubric: The rubric whose text and anchors are expanded.
        directory: Directory of the included files.
        role: Name of the rubric in error messages.
    """
    includes = IncludeLoader(directory, read_text)

    def expand_text(text: str) -> str:
        return Template(text, role, includes).expanded_source if "include" in text else text

    criteria = {
        name: {grade: expand_text(anchor) for grade, anchor in scale.items()}
        for name, scale in rubric.criteria.items()
    }
    return replace(rubric, text=expand_text(rubric.text), criteria=criteria)


def _parse_rubric(definition: dict[str, Any], file_stem: str | None) -> Rubric:
    """Build a rubric from a mapping of `_RUBRIC_KEYS`, or raise `_InvalidRubricError`."""
    for key in definition:
        if key not in _RUBRIC_KEYS:
            hint = format_suggestion(str(key), _RUBRIC_KEYS)
            raise _InvalidRubricError([key], f"unknown key {key!r}. {hint}")
    text = definition.get("rubric")
    raw_criteria = definition.get("criteria")
    shared_scale = definition.get("scale")
    if not isinstance(text, str | None) or not isinstance(raw_criteria, Mapping | None):
        message = "`rubric` must be text, and `criteria` must map each name to its anchors."
        raise _InvalidRubricError([], message)

    criteria = {}
    criterion_sentences = []
    for name, criterion in (raw_criteria or {}).items():
        if isinstance(criterion, str):  # a sentence, graded on the shared scale
            criterion_sentences.append(f"{name}: {criterion}")
            criteria[str(name)] = _parse_scale(shared_scale, ["criteria", name])
        else:
            criteria[str(name)] = _parse_scale(criterion, ["criteria", name])
    if shared_scale is not None and not criteria:
        criteria = {"score": _parse_scale(shared_scale, ["scale"])}
    elif shared_scale is not None and not criterion_sentences:
        message = "every criterion has its own anchors, so `scale` is unused."
        raise _InvalidRubricError(["scale"], message)

    text = "\n".join([(text or "").strip(), *criterion_sentences]).strip()
    return Rubric(text, criteria, _resolve_pass_at(definition.get("pass_at"), criteria), file_stem)


def _parse_scale(scale: Any, key_path: list[Any]) -> dict[int, str]:
    """Return the anchor of every grade from the lowest to the highest, with "" if it has none."""
    try:
        if isinstance(scale, Mapping):
            anchors = {int(str(grade)): str(anchor) for grade, anchor in scale.items()}
        else:
            anchors = {int(str(grade)): "" for grade in scale}
    except (TypeError, ValueError):
        anchors = {}
    grades = range(min(anchors, default=0), max(anchors, default=0) + 1)
    if not 2 <= len(grades) <= _MAX_GRADES_PER_SCALE:
        raise _InvalidRubricError(
            key_path,
            f"{key_path[-1]} needs 2 to {_MAX_GRADES_PER_SCALE} integer scores, "
            "as in {0: wrong, 1: partly right, 2: right}.",
        )
    return {grade: anchors.get(grade, "") for grade in grades}


def _resolve_pass_at(pass_at: Any, criteria: dict[str, dict[int, str]]) -> float | None:
    """Validate `pass_at`, which defaults to the first total above the midpoint.

    Returns:
        The minimum total that passes, or None for a pass/fail rubric.
    """
    if not criteria:
        if pass_at is not None:
            raise _InvalidRubricError(["pass_at"], "pass_at needs a scale or criteria.")
        return None
    min_total = sum(min(scale) for scale in criteria.values())
    max_total = sum(max(scale) for scale in criteria.values())
    if pass_at is None:
        return float((min_total + max_total) // 2 + 1)
    is_number = isinstance(pass_at, int | float) and not isinstance(pass_at, bool)
    if not (is_number and min_total <= pass_at <= max_total):
        message = f"pass_at must be a number from {min_total} to {max_total}, not {pass_at!r}."
        raise _InvalidRubricError(["pass_at"], message)
    return float(pass_at)
