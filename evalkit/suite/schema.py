"""The schema of a suite file. The scorers' options are derived from their signatures."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, create_model

import evalkit
from evalkit.gate.rules import RULE_NAMES, Rules
from evalkit.records.run import Vote
from evalkit.scorers.base import Scorer

_SECTION_CONFIG = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
_NON_FACTORY_MODULES = (Scorer.__module__, "evalkit.scorers.embeddings")
_FUNCTION_DESCRIPTION = "module:function, imported from the directory of this file"


class TaskSection(BaseModel):
    """One of `function`, `column`, `http` and `command`, or else a `model` to prompt."""

    model_config = _SECTION_CONFIG

    model: str | None = Field(
        None, description="A Claude model's id, or openai:NAME, bedrock:ID, vertex:ID and so on."
    )
    function: str | None = Field(None, description=_FUNCTION_DESCRIPTION)
    column: str | None = Field(None, description="The column of outputs that already exist.")
    http: str | None = Field(None, description="A URL to POST each case to.")
    command: list[str] | None = Field(None, description="A program and its arguments.")
    start_command: list[str] | None = Field(
        None, description="The program and arguments that start the server of an `http` task."
    )
    cwd: str | None = Field(
        None,
        description="Working directory of `command` or `start_command`, relative to this file. "
        "Default: the directory of this file.",
    )
    system: str | None = Field(None, description="The prompt.")
    system_file: str | None = Field(None, description="A file that holds the prompt.")
    user: str | None = Field(
        None, description="The user message, as a Jinja template. Default: {{ input }}."
    )
    max_tokens: int | None = Field(None, ge=1)
    output_schema: dict[str, Any] | str | None = Field(
        None, alias="schema", description="A JSON Schema for structured output, or its file."
    )
    params: dict[str, Any] | None = Field(
        None, description="Keyword arguments of the SDK's `create`."
    )
    tools: list[str | dict[str, Any]] | str | None = Field(
        None, description="Each a module:function or a JSON schema, or else a file of schemas."
    )
    handler: str | None = Field(
        None, description=f"Executes the tools that are schemas: {_FUNCTION_DESCRIPTION}"
    )
    max_turns: int | None = Field(None, ge=1)
    base_url: str | None = None
    api_key_env: str | None = Field(None, description="The environment variable with the API key.")
    price: dict[str, float] | None = Field(None, description="USD per million tokens.")
    headers: dict[str, str] | None = Field(None, description="Values may hold ${VARIABLE}.")
    columns: list[str] | None = Field(None, description="The columns to send. Default: input.")
    output: str | None = Field(None, description="A dotted path into the JSON reply.")
    conversation: bool | dict[str, Any] | None = Field(
        None, description="true plays each case's turns. Or give a simulated `user`, and max_turns."
    )


class ConversationSection(BaseModel):
    """Makes the task the agent of a conversation. `true` plays each case's `turns`."""

    model_config = _SECTION_CONFIG

    user: dict[str, Any] | None = Field(None, description="A simulated user: a task with a model.")
    max_turns: int = Field(8, ge=1)


class SuiteFile(BaseModel):
    """An evalkit suite. Paths are relative to this file."""

    model_config = _SECTION_CONFIG

    name: str | None = Field(None, description="Names the baseline and labels files.")
    cases: str | list[dict[str, Any]] = Field(description="A file, a glob, or the cases.")
    columns: dict[str, str | None] | None = Field(
        None, description="Maps evalkit's column names to the file's."
    )
    task: Any
    scorers: list[Any]
    repetitions: int = Field(1, ge=1)
    vote: Vote = "majority"
    gate: Any = None
    setup: str | None = Field(None, description=_FUNCTION_DESCRIPTION)
    teardown: str | None = Field(None, description=_FUNCTION_DESCRIPTION)
    timeout_s: float | None = Field(None, gt=0)
    record: bool = Field(
        True, description="Write a recording with the baseline, for `check --affected` to replay."
    )
    watch_calls: bool = Field(
        True,
        description="Record the cost of your code's SDK calls, cache them and limit their rate.",
    )


@functools.cache
def get_scorer_factories() -> dict[str, Callable[..., Scorer]]:
    """Return the public scorer factories, by name.

    This excludes `ek.scorer`, which a suite file spells `function`, and `ek.embed`, which is not a
    scorer.
    """
    return {
        name: getattr(evalkit, name)
        for name, module_name in evalkit._MODULES_BY_PUBLIC_NAME.items()
        if module_name.startswith("evalkit.scorers.") and module_name not in _NON_FACTORY_MODULES
    }


@functools.cache
def build_scorer_options_model(scorer_type: str) -> type[BaseModel]:
    """Build the pydantic model of a scorer's options from the signature of its factory."""
    factory = get_scorer_factories()[scorer_type]
    type_hints = get_type_hints(factory)
    defaults: dict[str, Any] = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:  # `**options: Unpack[SomeTypedDict]`
            option_hints = get_type_hints(*get_args(type_hints[name]))
            type_hints |= option_hints
            defaults |= dict.fromkeys(option_hints)
        else:
            defaults[name] = ... if parameter.default is parameter.empty else parameter.default
    type_hints["extract"] = str | dict[Literal["function"], str] | None
    fields: dict[str, Any] = {
        # The option's name is an alias, because pydantic reserves the field name `schema`.
        f"{name}_": (type_hints[name], Field(default, alias=name))
        for name, default in defaults.items()
        if name not in ("client", "dir")
    }
    summary = (inspect.getdoc(factory) or "").partition("\n")[0]
    return create_model(scorer_type, __config__=_SECTION_CONFIG, __doc__=summary, **fields)


def build_json_schema() -> dict[str, Any]:
    """Build the JSON Schema of a suite file, for completion and validation in editors."""
    schema = SuiteFile.model_json_schema()
    rule_types = get_type_hints(Rules)
    schema["properties"] |= {
        "task": TaskSection.model_json_schema(),
        "scorers": {"type": "array", "items": _build_scorer_entry_schema()},
        "gate": {
            "type": ["object", "null"],
            "additionalProperties": False,
            "properties": {key: TypeAdapter(rule_types[key]).json_schema() for key in RULE_NAMES},
        },
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _build_scorer_entry_schema() -> dict[str, Any]:
    """Build the JSON Schema of one entry in `scorers`: a bare name, or a mapping."""
    properties: dict[str, Any] = {
        "function": {"type": "string", "description": _FUNCTION_DESCRIPTION},
        "name": {"type": "string"},
        "better": {"type": "string", "pattern": "^(higher|lower)$"},
        "version": {
            "type": ["string", "number"],
            "description": "Change it to mark a new version.",
        },
        "depends_on": {
            "type": ["array", "string"],
            "items": {"type": "string"},
            "description": "Files, globs and $VARIABLE names that the function depends on.",
        },
    }
    for scorer_type in get_scorer_factories():
        options_schema = build_scorer_options_model(scorer_type).model_json_schema()
        first_option_schema = next(iter(options_schema["properties"].values()))  # can be bare
        properties[scorer_type] = {"anyOf": [options_schema, first_option_schema, {"type": "null"}]}
    mapping_schema = {"type": "object", "additionalProperties": False, "properties": properties}
    return {"anyOf": [{"enum": list(get_scorer_factories())}, mapping_schema]}
