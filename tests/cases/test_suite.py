"""Reading and adding cases through the `Suite` API."""

from pathlib import Path

import evalkit as ek


def test_a_null_column_is_blank_and_a_null_inside_expected_is_checked():
    Path("cases.jsonl").write_text(
        '{"input": "blank", "expected_kind": "bug", "expected_order": null}\n'
        '{"input": "invented", "expected": {"kind": "bug", "order": null}}\n'
        '{"input": "missing", "expected": {"kind": "bug", "order": null}}\n'
        '{"input": "null", "expected": {"kind": "bug", "order": null}}\n'
    )

    def extract_fields(input):
        return {"kind": "bug"} | {"missing": {}, "null": {"order": None}}.get(input, {"order": 7})

    run = ek.Suite("cases.jsonl", extract_fields, ek.fields(["kind", "order"])).run()
    assert list(run.trials.status) == ["pass", "fail", "fail", "pass"]


def test_add_redacts_credentials_in_a_new_case():
    path = Path("cases.jsonl")
    path.write_text('{"input": "hi", "expected": "hi"}\n')
    for _ in range(2):
        suite = ek.Suite(path, lambda input: input, ek.exact())
        suite.add({"input": "My key sk-ant-CANARY-42 fails", "expected": "account"})
    assert list(ek.load_cases(path).input) == ["hi", "My key [redacted] fails"]
