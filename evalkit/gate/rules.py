"""The `gate:` section of a suite."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from evalkit.cases import Case
from evalkit.errors import ConfigError, format_suggestion
from evalkit.records.case_results import find_scorer_name
from evalkit.records.predictions import ClassLabels
from evalkit.records.run import Setup, get_case_category
from evalkit.stats.classification import compute_classification_metrics

Switch = Annotated[bool, BeforeValidator(lambda value: False if value is None else value)]
Amount = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Increase = Annotated[float, Field(ge=0, le=10)]

DEFAULT_MAX_SCORE_DROP = 0.05  # the default of `max_score_drop`


class Rules(BaseModel):
    """The limits that a check enforces. None turns a rule off, and rates are fractions."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    baseline: Switch = True
    ratchet: Switch = True
    strict: Switch = False
    max_drop: Fraction | None = 0.02
    max_category_drop: Fraction | None = 0.10
    detectable_drop: Annotated[float, Field(gt=0, le=1)] | None = 0.10
    max_trials: Annotated[int, Field(gt=0)] | None = 800
    max_score_drop: Fraction | dict[str, Fraction | None] | None = DEFAULT_MAX_SCORE_DROP
    max_cost_increase: Increase | None = 0.50
    max_latency_increase: Increase | None = None
    max_errors: Annotated[int, Field(ge=0)] | None = 0
    min_pass_rate: Fraction | None = None
    min_category_pass_rate: Fraction | dict[str, Fraction | None] | None = None
    min_mean_score: dict[str, float | None] | None = None
    min_metric: dict[str, Fraction | None] | None = None
    max_p95_latency_s: Amount | None = None
    min_judge_agreement: Fraction | None = None

    @property
    def explicit_values(self) -> dict[str, Any]:
        """The rules that were set explicitly, by name."""
        return self.model_dump(exclude_unset=True)

    @property
    def drop_margin(self) -> float | None:
        """The drop in the pass rate that the evidence must exclude, or None if there is none.

        A drop near `max_drop` is allowed, and so could be neither blocked nor excluded.
        """
        if self.detectable_drop is None or self.max_drop is None:
            return None
        return max(self.detectable_drop, 2 * self.max_drop)

    def get_limit(self, rule: str, name: str | None = None) -> Any:
        """Return `rule`'s value for a category or score. An unlisted `name` has the default."""
        value = getattr(self, rule)
        return value.get(name, Rules.model_fields[rule].default) if type(value) is dict else value

    def list_names(self, rule: str) -> list[str]:
        """List the categories or scores for which `rule` has a separate value."""
        value = getattr(self, rule)
        return sorted(value) if type(value) is dict else []


RULE_NAMES = list(Rules.model_fields)


def parse_rules(mapping: Mapping[str, Any] | None, defaults: Rules | None = None) -> Rules:
    """Parse the `gate:` section of a suite file, or a `gate=` argument.

    Args:
        mapping: The values by rule name.
        defaults: The rules that `mapping` overrides.

    Raises:
        ConfigError: If a key is unknown or a value is invalid.
    """
    if not isinstance(mapping, Mapping | None):
        raise ConfigError(f"gate must hold rules, such as max_drop: 0.02, not {mapping!r}.")
    values = defaults.explicit_values if defaults else {}
    for key, value in (mapping or {}).items():
        is_mapping = isinstance(value, Mapping)
        values[str(key)] = {str(name): value[name] for name in value} if is_mapping else value
    try:
        return Rules(**values)
    except ValidationError as error:
        raise ConfigError(_format_validation_error(error)) from None


def _format_validation_error(validation_error: ValidationError) -> str:
    """Return a message that names the invalid rule and the expected value."""
    # A union type has one error per member. The deepest is about the member that was used.
    error = max(validation_error.errors(), key=lambda error: len(error["loc"]))
    key, value = str(error["loc"][0]), error["input"]
    match error["type"]:
        case "extra_forbidden":
            return f"gate: unknown key {key!r}. {format_suggestion(key, RULE_NAMES)}"
        case "less_than_equal":
            return f"gate.{key} is a fraction: for {value:g}%, write {value / 100:g}."
        case "greater_than_equal":
            return f"gate.{key} cannot be negative, but is {value}."
        case "greater_than":
            return f"gate.{key} must be more than 0, or null to turn it off, not {value}."
        case "bool_type":
            return f"gate.{key} must be true or false, not {value!r}."
        case "int_type":
            return f"gate.{key} counts trials, so it must be an integer, not {value!r}."
        case "dict_type" if key == "min_metric":
            return f"gate.{key} must name its metrics, as in {{macro_f1: 0.9}}, not {value!r}."
        case "dict_type":
            return f"gate.{key} must name its scores, as in {{tone: 4.0}}, not {value!r}."
    return f"gate.{key} must be a number, or null to turn it off, not {value!r}."


def validate_rules(rules: Rules, cases: Sequence[Case], get_setup: Callable[[], Setup]) -> None:
    """Reject a rule that names an unknown category, score or metric, and so could never fail.

    Args:
        rules: The rules to validate.
        cases: All cases of the suite.
        get_setup: Returns the task and scorers. It is called only if a rule names a score.

    Raises:
        ConfigError: If a name is unknown.
    """
    if names := rules.list_names("min_category_pass_rate"):
        categories = {get_case_category(case) for case in cases}
        for name in sorted(set(names) - categories):
            hint = format_suggestion(name, categories)
            raise ConfigError(f"gate.min_category_pass_rate: no category {name!r}. {hint}")
    if not any(map(rules.list_names, ("min_mean_score", "max_score_drop", "min_metric"))):
        return
    setup = get_setup()
    scores = set(setup.scorers)
    for name, scorer in setup.scorers.items():
        scores |= {f"{name}.{key}" for key in (*scorer.criteria, *scorer.subscores)}
    # The keys that a scorer function returns are not known until it runs.
    functions = [name for name, scorer in setup.scorers.items() if scorer.is_function]
    for rule in ("min_mean_score", "max_score_drop"):
        for name in sorted(set(rules.list_names(rule)) - scores):
            if not find_scorer_name(name, functions):
                hint = format_suggestion(name, scores)
                raise ConfigError(f"gate.{rule}: no score {name!r}. {hint}")
    if names := rules.list_names("min_metric"):
        labels = ClassLabels(cases, setup).labels
        metrics = compute_classification_metrics(Counter((label, label) for label in labels))
        for name in sorted(set(names) - metrics.keys()):
            hint = format_suggestion(name, metrics)
            raise ConfigError(f"gate.min_metric: no metric {name!r}. {hint}")


def get_score_range(score: str, setup: Setup) -> tuple[float, float] | None:
    """Return the minimum and maximum of `score`, or None if a user's function computes it."""
    name = find_scorer_name(score, setup.scorers)
    if name is None or (scorer := setup.scorers[name]).is_function:
        return None
    criterion, criteria = score.removeprefix(f"{name}."), scorer.criteria
    scales = [criteria[criterion]] if criterion in criteria else criteria.values()
    return (sum(map(min, scales)), sum(map(max, scales))) if scales else (0, 1)
