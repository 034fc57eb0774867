"""Output schemas are converted without excluding valid values, or rejected before the run."""

import datetime
import json
from typing import Any, Literal

import anthropic
import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from provider_validation import find_claude_schema_error, find_openai_schema_error

import evalkit as ek
from evalkit.providers import registry
from evalkit.providers.messages import Request

CLAUDE = "claude-sonnet-5-6"
OPENAI = "openai:gpt-5"
STRING_SCHEMA = {"type": "string"}


def run_single_trial(model, schema):
    [trial] = ek.Suite([{"input": "hi"}], ek.Prompt(model, schema=schema), [ek.regex(".")]).run()
    return trial


def build_object_schema(**properties):
    return {"type": "object", "properties": properties}


def convert_for_claude(schema):
    claude = registry.get_provider("anthropic")
    body = claude.finalize_body(claude.encode_request("m", Request(None, [], 9, schema)))
    return body["output_config"]["format"]["schema"]


def convert_for_openai(schema):
    body = registry.get_provider("openai").encode_request("m", Request(None, [], 9, schema))
    return body["response_format"]["json_schema"]


class Address(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    floor: int = 0


class SupportRequest(pydantic.BaseModel):
    team: Literal["bug", "billing"]
    urgency: int = pydantic.Field(le=3, description="How soon")
    home: Address = pydantic.Field(description="Where")
    tags: list[str]
    due: datetime.date | None = None


class Tree(pydantic.BaseModel):
    children: list["Tree"]


def create_model_with_field(annotation):
    return pydantic.create_model("Model", extra=(annotation, ...))


@pytest.mark.parametrize(
    ("schema", "error_pattern"),
    [
        (
            create_model_with_field(dict[str, str]),
            r"\$\.extra is an object whose keys are not all listed",
        ),
        ({"type": "object"}, r"\$ is an object"),
        (
            build_object_schema(a=STRING_SCHEMA) | {"additionalProperties": STRING_SCHEMA},
            r"\$ is an object",
        ),
        (create_model_with_field(Any), r"\$\.extra may be any value"),
        (create_model_with_field(list), r"\$\.extra\[\] may be any value"),
        (Tree, r"\$\.children\[\] is recursive"),
        (build_object_schema(a={"$ref": "#/$defs/gone"}), "outside the schema"),
        (
            build_object_schema(**{f"p{n}": STRING_SCHEMA for n in range(25)}),
            "25 optional properties",
        ),
    ],
)
def test_schema_unsupported_by_claude_is_rejected_before_run(schema, error_pattern):
    with pytest.raises(ek.ConfigError, match=error_pattern):
        ek.Prompt(CLAUDE, schema=schema)


def test_pydantic_schema_for_claude_matches_sdk_transform():
    assert convert_for_claude(SupportRequest.model_json_schema()) == anthropic.transform_schema(
        SupportRequest
    )


CURRENCY_SCHEMA = {"type": "string", "pattern": "^[A-Z]{3}$"}


@pytest.mark.parametrize(
    ("schema", "valid_value", "invalid_value"),
    [
        (
            build_object_schema(a={"$ref": "#/definitions/c"})
            | {"definitions": {"c": CURRENCY_SCHEMA}},
            {"a": "EUR"},
            {"a": "e"},
        ),
        (
            build_object_schema(a=CURRENCY_SCHEMA, b={"$ref": "#/properties/a"}),
            {"b": "EUR"},
            {"b": 1},
        ),
        (
            {"allOf": [build_object_schema(a=STRING_SCHEMA), build_object_schema(b=STRING_SCHEMA)]},
            {"a": "", "b": ""},
            {"a": 1},
        ),
        (
            build_object_schema(a=STRING_SCHEMA, b=STRING_SCHEMA)
            | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            {"b": ""},
            {},
        ),
        (
            create_model_with_field(tuple[int, str]).model_json_schema(),
            {"extra": [1, ""]},
            {"extra": [None]},
        ),
        (build_object_schema(a={"type": "string", "pattern": r"^(?!x)\w+$"}), {"a": "y"}, {"a": 1}),
    ],
)
def test_schema_converted_for_claude_accepts_valid_and_rejects_invalid_values(
    provider, schema, valid_value, invalid_value
):
    provider.set_replies(valid_value)
    assert json.loads(run_single_trial(CLAUDE, schema).output) == valid_value
    validator = jsonschema.Draft202012Validator(
        provider.requests[0]["output_config"]["format"]["schema"]
    )
    assert (validator.is_valid(valid_value), validator.is_valid(invalid_value)) == (True, False)


SUPPORT_REQUEST = {"team": "bug", "urgency": 1, "home": {"city": "Oslo"}, "tags": [], "due": None}


@pytest.mark.parametrize(
    ("schema", "wire_value", "output"),
    [
        ({"type": "array", "items": STRING_SCHEMA}, {"value": ["a"]}, '["a"]'),
        ({"enum": ["yes", "no"]}, {"value": "no"}, "no"),
        (
            SupportRequest,
            SUPPORT_REQUEST | {"home": {"city": "Oslo", "floor": None}},
            json.dumps(SUPPORT_REQUEST),
        ),
        (Tree, {"value": {"children": [{"children": []}]}}, '{"children": [{"children": []}]}'),
    ],
)
def test_openai_strict_mode_supports_any_root_type_and_pydantic_models(
    provider, schema, wire_value, output
):
    provider.set_replies(wire_value)
    assert [run_single_trial(OPENAI, schema).output for _ in ("fresh", "cached")] == [output] * 2
    [request] = provider.requests
    assert request["response_format"]["json_schema"]["strict"]
    jsonschema.validate(wire_value, request["response_format"]["json_schema"]["schema"])


def test_schema_unsupported_by_strict_mode_is_sent_unchanged_and_validated_locally(provider):
    model = create_model_with_field(dict[str, str])
    provider.set_replies({"extra": {"a": 1}}, {"extra": {"a": "b"}})
    assert [run_single_trial(OPENAI, model).status for _ in "12"] == ["error", "pass"]
    sent_format = provider.requests[0]["response_format"]["json_schema"]
    assert (sent_format["schema"], sent_format["strict"]) == (model.model_json_schema(), False)


@pytest.mark.parametrize("model", [CLAUDE, OPENAI])
def test_reordering_properties_changes_cache_key(provider, model):
    provider.set_replies({"answer": "", "why": ""})
    required_fields = {"required": ["answer", "why"]}
    for schema in [
        build_object_schema(answer=STRING_SCHEMA, why=STRING_SCHEMA),
        build_object_schema(why=STRING_SCHEMA, answer=STRING_SCHEMA),
    ] * 2:
        run_single_trial(model, schema | required_fields)
    assert len(provider.requests) == 2


# Each sample is (schema, a valid value, that value as encoded in OpenAI's strict mode).
LEAF_SAMPLES = st.sampled_from(
    [
        (CURRENCY_SCHEMA, "EUR", "EUR"),
        ({"type": "integer", "minimum": 3}, 3, 3),
        ({"enum": ["a", 1]}, 1, 1),
        ({"type": ["string", "null"]}, None, None),
        ({"$ref": "#/definitions/flag", "description": "On"}, True, True),
    ]
)


def build_object_sample(members):
    schema = build_object_schema(
        **{name: member_schema for name, ((member_schema, _, _), _) in members.items()}
    )
    schema["required"] = [name for name, (_, presence) in members.items() if presence == "required"]
    value, wire_value = {}, {}
    for name, ((_, item, wire_item), presence) in members.items():
        wire_value[name] = None
        if presence != "left out" or item is None:
            value[name], wire_value[name] = item, wire_item
    return schema, value, wire_value


def build_nested_samples(child_samples):
    presences = st.sampled_from(["required", "given", "left out"])
    members = st.dictionaries(
        st.sampled_from(["type", "value", "$ref"]), st.tuples(child_samples, presences), min_size=1
    )
    lists = child_samples.map(
        lambda sample: ({"type": "array", "items": sample[0]}, [sample[1]], [sample[2]])
    )
    unions = child_samples.map(
        lambda sample: ({"oneOf": [sample[0], {"const": "none"}]}, sample[1], sample[2])
    )
    return members.map(build_object_sample) | lists | unions


@given(st.recursive(LEAF_SAMPLES, build_nested_samples, max_leaves=6))
def test_valid_values_satisfy_converted_schema_for_both_providers(sample):
    schema, value, wire_value = sample
    schema = schema | {"definitions": {"flag": {"type": "boolean"}}}
    assert find_claude_schema_error(convert_for_claude(schema)) is None
    assert jsonschema.Draft202012Validator(convert_for_claude(schema)).is_valid(value)
    sent_format = convert_for_openai(schema)
    wire_value = wire_value if schema.get("type") == "object" else {"value": wire_value}
    assert (sent_format["strict"], find_openai_schema_error(sent_format)) == (True, None)
    assert jsonschema.Draft202012Validator(sent_format["schema"]).is_valid(wire_value)
    restored = registry.get_provider("openai").restore_output(json.dumps(wire_value), schema)
    assert json.loads(restored) == value
