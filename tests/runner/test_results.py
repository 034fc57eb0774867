import asyncio
import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from provider import FAKE_API_KEY, MockError, MockReply, build_tool_use_reply
from statsmodels.stats.proportion import proportion_confint

import evalkit as ek

CASES = [
    {"id": key, "input": key, "expected": key, "category": "x" if key < "c" else "y"}
    for key in "abc"
]
TRIAL_COLUMNS = """run_id suite variant case_id category repetition status input output error
    stop_reason model latency_s input_tokens output_tokens cache_read_tokens cache_write_tokens
    cost_usd judge_cost_usd spent_usd cached"""


def echo_input(input):
    return input


def test_rows_are_in_case_order_regardless_of_completion_order():
    async def sleep_then_answer(input):
        await asyncio.sleep({"a": 0.04, "b": 0.02, "c": 0}[input])
        return {"a": "a", "c": "wrong"}[input]

    run = ek.Suite(CASES, sleep_then_answer, [ek.exact()]).run()
    assert run.trials.columns.tolist() == TRIAL_COLUMNS.split()
    assert run.trials[["case_id", "status"]].values.tolist() == [
        ["a", "pass"],
        ["b", "error"],
        ["c", "fail"],
    ]
    assert run.scores[["case_id", "passed"]].values.tolist() == [["a", True], ["c", False]]
    summary = run.summary().iloc[0]
    assert (summary.n, summary.passed, summary.failed, summary.errors) == (3, 1, 1, 1)
    assert (summary.low, summary.high) == pytest.approx(proportion_confint(1, 3, method="wilson"))


@pytest.mark.parametrize(
    ("vote", "outputs", "status"),
    [
        ("majority", "aax", "passed"),
        ("majority", "ax", "failed"),
        ("majority", "a!x", "errors"),
        ("majority", "aa!", "passed"),
        ("all", "aax", "failed"),
        ("any", "!xa", "passed"),
    ],
)
def test_vote_combines_repetitions_into_a_case_status(vote, outputs, status):
    replies = iter(outputs)
    suite = ek.Suite(
        CASES[:1], lambda: {"a": "a", "x": "x"}[next(replies)], [ek.exact()], vote=vote
    )
    run = suite.run(repetitions=len(outputs), concurrency=1)
    assert run.summary()[["n", status]].values.tolist() == [[1, 1]]
    assert run.trials.repetition.tolist() == list(range(1, len(outputs) + 1))


def test_frames_keep_their_dtypes_through_concat_and_parquet(provider):
    tasks = (lambda input: {"said": [input]}, lambda: 1 / 0, ek.Prompt("claude-haiku-5-5"))
    runs = [ek.Suite(CASES, task, [ek.exact()]).run() for task in tasks]
    for frames in ([run.trials for run in runs], [run.scores for run in runs], [ek.list_runs()]):
        combined_frame = pd.concat(frames, ignore_index=True)
        assert combined_frame.dtypes.equals(frames[0].dtypes)
        assert "object" not in set(map(str, combined_frame.dtypes))
        combined_frame.to_parquet("out.parquet")
        assert len(pd.read_parquet("out.parquet")) == len(combined_frame)


def test_summaries_by_any_column_and_by_tag():
    cases = [
        case | {"tags": tags} for case, tags in zip(CASES, [["p", "q"], ["q"], None], strict=True)
    ]
    run = ek.Suite(cases, echo_input, [ek.exact()]).run()
    assert run.summary(by="category").set_index("category").n.to_dict() == {"x": 2, "y": 1}
    assert run.summary(by="tags").set_index("tags").n.to_dict() == {"(none)": 1, "p": 1, "q": 2}
    with pytest.raises(ek.ConfigError, match="Did you mean 'category'"):
        run.summary(by="catgory")


def test_percentiles_interpolate(provider):
    request_numbers = itertools.count(1)
    provider.reply_handler = lambda body: MockReply(
        usage={"input_tokens": next(request_numbers) ** 2, "output_tokens": 0}
    )
    run = ek.Suite(CASES[:1], ek.Prompt("claude-haiku-5-5"), [ek.exact()]).run(repetitions=20)
    summary = run.summary().iloc[0]
    assert summary.p95_tokens == pytest.approx(np.percentile(np.arange(1, 21) ** 2, 95))
    assert summary.p95_latency_s == pytest.approx(run.trials.latency_s.quantile(0.95))
    assert summary.cost_usd == pytest.approx(run.trials.cost_usd.sum())


@pytest.mark.parametrize(
    ("only", "expected_ids"),
    [
        ("b", "b"),
        (["c", "a"], "ac"),
        ("category=x", "ab"),
        (["category=x", "b", "c"], "b"),
        ({"Category": ["y"]}, "c"),
    ],
)
def test_only_selects_cases_by_id_or_column(only, expected_ids):
    assert ek.Suite(CASES, echo_input, [ek.exact()]).run(only=only).trials.case_id.tolist() == list(
        expected_ids
    )


@pytest.mark.parametrize("only", ["z", "category=z", "catgory=x", [], ["category=y", "a"]])
def test_only_is_rejected_if_it_matches_no_case(only):
    with pytest.raises(ek.ConfigError, match="only: "):
        ek.Suite(CASES, echo_input, [ek.exact()]).run(only=only)


def test_stored_run_is_loaded_in_full(provider):
    provider.set_replies(
        build_tool_use_reply("echo_input", input="é"), {"explanation": "Fine.", "score": 2}
    )
    judge = ek.judge("Good?", scale={1: "no", 2: "yes"})
    suite = ek.Suite(
        CASES, ek.Prompt("claude-sonnet-5-6", "Hi.", tools=[echo_input]), [ek.exact(), judge]
    )
    run = suite.run(id="first", repetitions=2)
    assert ek.load_run("first").record == run.record
    assert json.loads(json.dumps(run.to_dict()))["results"][0]["scores"][1]["reason"] == "Fine."
    with pytest.raises(ek.ConfigError, match="'first' is taken"):
        suite.run(id="first")
    with pytest.raises(ek.StoreError, match="Did you mean 'first'"):
        ek.load_run("frist")


def test_rescoring_calls_no_task_and_keeps_its_errors():
    calls = []

    def record_call(input):
        calls.append(input)
        return {"said": {"a": "a", "c": "C"}[input]}

    original_run = ek.Suite(CASES, record_call, [ek.exact()]).run()
    rescored_run = ek.load_run(original_run.id).rescore(
        [lambda output, expected: output["said"] == expected]
    )
    assert (rescored_run.trials.status.tolist(), len(calls)) == (["pass", "error", "fail"], 3)
    assert ek.load_run(original_run.id).trials.status.tolist() == ["fail", "error", "fail"]
    assert ek.load_run(rescored_run.id).record == rescored_run.record


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "jsonl"])
def test_special_characters_survive_a_run_and_every_export_format(suffix):
    run = ek.Suite(CASES, lambda: "=1+1 \ud83d\0\x1b 🙂", [ek.exact()], name="a:b/c").run()
    run.export(f"out.{suffix}")
    exported = ek.load_cases(f"out.{suffix}", columns={"id": "case_id"})
    assert exported.id.tolist() == list("abc")
    assert exported.output.str.contains("=1+1 \ufffd", regex=False).all()
    assert "exact_reason" in exported


def test_a_credential_is_stored_nowhere(provider, tmp_path):
    def raise_with_api_key(input):
        raise ValueError(f"bad key {FAKE_API_KEY}")

    provider.set_replies(
        MockReply(f"the key is {FAKE_API_KEY}"),
        MockError(400, FAKE_API_KEY),
        build_tool_use_reply("raise_with_api_key", input=FAKE_API_KEY),
        "ok",
    )
    runs = [
        ek.Suite(CASES, raise_with_api_key, [ek.exact()]).run(),
        ek.Suite(
            [{"input": FAKE_API_KEY}],
            lambda: FAKE_API_KEY,
            [lambda output: ek.Score(0, False, output)],
        ).run(),
        ek.Suite(
            CASES,
            ek.Prompt("claude-haiku-5-5", FAKE_API_KEY, tools=[raise_with_api_key]),
            [ek.exact()],
        ).run(concurrency=1),
    ]
    assert "[redacted]" in runs[0].trials.error[0]
    assert not any("CANARY" in json.dumps(run.to_dict()) + repr(run) for run in runs)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files
    assert not any(b"CANARY" in path.read_bytes() for path in files)


def test_store_is_created_at_the_git_root_with_its_own_gitignore(tmp_path, monkeypatch):
    monkeypatch.delenv("EVALKIT_HOME")
    for directory in (".git", "deep"):
        Path(directory).mkdir()
    monkeypatch.chdir("deep")
    ek.Suite(CASES, echo_input, [ek.exact()]).run()
    assert (tmp_path / ".evalkit" / ".gitignore").read_text() == "*\n"
