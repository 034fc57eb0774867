"""Outputs that must be valid JSON and conform to a JSON Schema or a pydantic model."""

import datetime

import pydantic
import pytest
from scoring_helpers import is_passing, run_scorer

import evalkit as ek


def test_valid_json_checks_syntax_and_schema():
    schema = {"type": "object", "properties": {"n": {"maximum": 5}}, "required": ["n"]}
    assert is_passing(ek.valid_json(schema), 'Here:\n```json\n{"n": 5}\n```')
    assert "$.n: 6 is greater" in run_scorer(ek.valid_json(schema), {"n": 6}).scores[0].reason
    for invalid_json in ("NaN", '{"a": 1,}', '{"a": 1, "a": 2}', "[" * 100_000):
        assert not is_passing(ek.valid_json(), invalid_json)


def test_an_unclosed_code_fence_is_parsed_in_linear_time():
    assert not is_passing(ek.valid_json(), "```" + " " * 200_000 + "{}")


@pytest.mark.parametrize(
    ("output", "should_pass"),
    [
        ('```json\n{"code": "```py\\nx = 1\\n```"}\n```', True),
        ('Here [1], as {"a": ...}:\n````JSON\n{"a": "```"}\n````\nDone.', True),
        ("~~~json\n[1]\n~~~", True),
        ('{"a": "see ```json\\n{}\\n``` and th', False),
        ('{"a": "see ```json\n{}\n``` and th', False),
        ('Sure: [{"a": "}] ```1```", "b": 2', False),
        ('```json\n{"a": "``` or ```{}``` and', False),
        ('```json\n{"a": 1}', False),
        ("```json\n1\n```\nor\n```json\n2\n```", False),
    ],
)
def test_a_code_fence_inside_a_json_string_is_not_a_delimiter(output, should_pass):
    assert is_passing(ek.valid_json(), output) is should_pass


def build_booking_model(max_nights):
    class Booking(pydantic.BaseModel):
        day: datetime.date
        made: datetime.datetime | None = None
        nights: int = 1

        @pydantic.field_validator("nights")
        @classmethod
        def validate_nights(cls, nights):
            assert nights <= max_nights, "too long a stay"
            return nights

    return Booking


def test_a_pydantic_model_applies_its_own_validators():
    scorer = ek.valid_json(build_booking_model(7))
    assert is_passing(scorer, '{"day": "2026-02-28", "made": "2026-01-01T10:00:00"}')
    assert (
        "$.day: Input should be a valid date"
        in run_scorer(scorer, {"day": "soon"}).scores[0].reason
    )
    assert "too long" in run_scorer(scorer, {"day": "2026-02-28", "nights": 8}).scores[0].reason


@pytest.mark.parametrize(
    ("format_name", "valid_value", "invalid_value"),
    [
        ("date", "2026-02-28", "2026-02-30"),
        ("date-time", "2026-02-28T10:00:00Z", "soon"),
        ("time", "10:00:00Z", "noon"),
        ("duration", "P3D", "3 days"),
        ("email", "a@example.test", "nobody"),
        ("hostname", "example.test", "not a host"),
        ("uri", "https://example.test/a", "not a link"),
        ("ipv4", "192.0.2.1", "192.0.2"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123"),
    ],
)
def test_schema_format_keywords_are_validated(format_name, valid_value, invalid_value):
    scorer = ek.valid_json({"items": {"format": format_name}})
    assert (is_passing(scorer, [valid_value]), is_passing(scorer, [invalid_value])) == (True, False)


def test_a_schema_is_validated_under_its_declared_draft():
    format_draft_uri = "http://json-schema.org/draft-0{}/schema#".format
    tuple_schema = {
        "$schema": format_draft_uri(7),
        "items": [{"type": "string"}],
        "additionalItems": False,
    }
    assert [is_passing(ek.valid_json(tuple_schema), value) for value in (["a"], ["a", 1])] == [
        True,
        False,
    ]
    exclusive_maximum_schema = {
        "$schema": format_draft_uri(4),
        "maximum": 5,
        "exclusiveMaximum": True,
    }
    assert [is_passing(ek.valid_json(exclusive_maximum_schema), value) for value in (4, 5)] == [
        True,
        False,
    ]
    dependencies_schema = {"$schema": format_draft_uri(7), "dependencies": {"a": ["b"]}}
    assert not is_passing(ek.valid_json(dependencies_schema), {"a": 1})


def test_a_validator_change_alters_the_fingerprint():
    strict, strict_copy, lenient = (
        ek.valid_json(build_booking_model(nights)) for nights in (7, 7, 70)
    )
    assert (
        strict.compute_fingerprint()
        == strict_copy.compute_fingerprint()
        != lenient.compute_fingerprint()
    )
