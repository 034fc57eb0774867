import json

import pytest
from provider import FAKE_API_KEY

import evalkit as ek

CASES = [
    {"id": "a", "input": "Where is my\nrefund?", "context": "Returns take ten days.", "tags": "x"},
    {"id": "b", "input": "A refund is where?", "context": f"The key is {FAKE_API_KEY}."},
    {"id": "c", "input": "Is this a bug?", "context": "None known."},
]
OUTPUTS_BY_CASE_ID = {
    "a": {"team": "billing", "quote": 'She said "at once"'},
    "b": '{"team":"bug","name":"Zo\\u00eb"}',
    "c": {"team": "billing"},
}


@pytest.fixture
def explorer():
    def get_output(id, input, context):
        return OUTPUTS_BY_CASE_ID[id]

    return ek.explore(ek.Suite(CASES, get_output, lambda output: True).run())


@pytest.mark.parametrize(
    ("search", "expected_ids"),
    [
        ("refund WHERE", "ab"),
        ('"my refund"', "a"),
        ('"refund where"', ""),
        ("ten days", "a"),
        ('said "at once"', "a"),
        ('"team": "bug"', "b"),
        ('"team":"billing"', "ac"),
        ('{"team":"billing"}', "ac"),
        ('"team": "bil', "ac"),
        ('"my ref', "a"),
        ('"', "abc"),
        ("zoë", "b"),
    ],
)
def test_search_matches_separate_words_quoted_phrases_and_json(explorer, search, expected_ids):
    explorer._handle_custom_msg({"command": "filter", "arguments": {"search": search}}, [])
    assert "".join(trial.case_id for trial in explorer.trials) == expected_ids


def test_all_columns_are_shown_with_credentials_redacted(explorer):
    field_names = [name for name, _, _ in explorer.view["trial"]["fields"]]
    assert field_names == ["input", "context", "output", "tags"]
    explorer._handle_custom_msg({"command": "move_selection", "arguments": {"offset": 1}}, [])
    assert "The key is [redacted]" in json.dumps(explorer.view)
