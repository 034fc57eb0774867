import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from provider import MockError, get_user_text

import evalkit as ek

CATEGORIES_BY_WORD = {
    "ant": "insect",
    "bee": "insect",
    "cod": "fish",
    "eel": "fish",
    "fly": "insect",
}
CASES = [
    {"id": word, "input": word, "expected": "yes", "category": category, "split": "dev"}
    for word, category in CATEGORIES_BY_WORD.items()
] + [{"id": "gar", "input": "gar", "expected": "yes", "category": "fish", "split": "Holdout"}]


def return_yes_if_in_prompt(input, prompt):
    return "yes" if input in prompt else "no"


@pytest.fixture
def suite():
    Path("prompt.md").write_text("ant bee cod\n")
    return ek.Suite(
        CASES, ek.Function(return_yes_if_in_prompt, prompt=Path("prompt.md")), ek.exact()
    )


def summarize_change(change):
    """Return the comparison target, the broken case IDs and the fixed case IDs."""
    return change.target, change.contrast.ids("broken"), change.contrast.ids("fixed")


def test_first_attempt_is_compared_with_baseline_and_second_with_previous_attempt(suite):
    suite.accept()
    iteration = ek.Iteration(suite)
    assert iteration.choices()["failures"] == ["eel", "fly"]
    assert iteration.run("ant bee eel").totals["pass_rate"] == 3 / 5
    iteration.run("ant eel fly")
    assert summarize_change(iteration.change(1)) == ("baseline", ["cod"], ["eel"])
    assert summarize_change(iteration.change(2)) == (1, ["bee"], ["fly"])
    assert summarize_change(iteration.change(2, "baseline")) == (
        "baseline",
        ["bee", "cod"],
        ["eel", "fly"],
    )


def test_attempt_on_a_subset_is_skipped_as_comparison_target(suite):
    iteration = ek.Iteration(suite)
    iteration.run()
    assert iteration.change(1) is None
    assert iteration.run("eel fly", cases="failures").totals["cases"] == 2
    iteration.run("eel fly")
    assert summarize_change(iteration.change(3)) == (1, ["ant", "bee", "cod"], ["eel", "fly"])


def get_selected_attempt(suite, **options):
    """Return the view of the attempt that a new workbench selects."""
    return ek.workbench(suite, **options).view["selected_attempt"]


def ids(view, kind):
    return [row["case_id"] for row in view["cases"][kind]["rows"]]


@pytest.fixture
def suite_and_error_inputs():
    """A suite, and the mutable set of inputs for which its task raises `ConnectionError`."""
    error_inputs = set()

    def raise_for_error_inputs(input, prompt):
        if input in error_inputs:
            raise ConnectionError("unreachable")
        return return_yes_if_in_prompt(input, prompt)

    return ek.Suite(
        CASES, ek.Function(raise_for_error_inputs, prompt="ant bee cod eel"), ek.exact()
    ), error_inputs


def test_errored_cases_are_excluded_from_comparison_and_add_a_warning(suite_and_error_inputs):
    suite, error_inputs = suite_and_error_inputs
    iteration = ek.Iteration(suite)
    error_inputs.update(["ant", "bee"])
    iteration.run()
    error_inputs.clear()
    iteration.run()
    overall = iteration.change(2).contrast.overall
    assert (overall.n, overall.difference, overall.fixed) == (3, 0, 0)
    view = ek.workbench(suite).view
    assert [row["warnings"] for row in view["attempts"]] == [["2 errored"], []]
    assert "leaves out 2 cases that errored" in view["selected_attempt"]["notes"][0]
    assert ids(view["selected_attempt"], "fixed") == []


@pytest.mark.parametrize("outage", [list(CATEGORIES_BY_WORD), ["cod", "eel"]])
def test_attempt_during_an_outage_is_skipped_as_comparison_target(suite_and_error_inputs, outage):
    suite, error_inputs = suite_and_error_inputs
    iteration = ek.Iteration(suite)
    iteration.run()
    error_inputs.update(outage)
    iteration.run()
    error_inputs.clear()
    iteration.run("ant bee")
    assert summarize_change(iteration.change(3)) == (1, ["cod", "eel"], [])


def test_attempt_with_one_error_in_100_cases_remains_the_comparison_target():
    def return_x_unless_equal(input, prompt):
        return "x" if input != prompt else None

    cases = [{"input": str(n), "expected": "x"} for n in range(100)]
    iteration = ek.Iteration(
        ek.Suite(cases, ek.Function(return_x_unless_equal, prompt="none"), ek.exact())
    )
    for prompt in ("none", "7", "none"):
        iteration.run(prompt)
    assert iteration.change(3).target == 2


def test_attempt_is_compared_with_its_parent(suite):
    iteration = ek.Iteration(suite)
    iteration.run()
    iteration.run("nothing")
    assert iteration.restore(1).prompt == "ant bee cod\n"
    assert iteration.choices()["failures"] == ["eel", "fly"]
    iteration.run("ant bee")
    assert summarize_change(ek.Iteration(suite).change(3)) == (1, ["cod"], [])
    iteration.reload_prompt()
    assert iteration.run("ant").parent == 1


def test_every_case_whose_verdict_changed_is_listed():
    calls = []

    def return_yes_on_first_call(input, prompt):
        calls.append((input, prompt))
        return "yes" if input in prompt or calls.count((input, prompt)) == 1 else "no"

    suite = ek.Suite(
        CASES,
        ek.Function(return_yes_on_first_call, prompt="ant bee cod"),
        ek.exact(),
        repetitions=3,
    )
    iteration = ek.Iteration(suite, concurrency=1)
    iteration.run()
    iteration.run("cod eel")
    view = get_selected_attempt(suite)
    assert (ids(view, "broken"), ids(view, "fixed")) == (
        ["ant", "bee"],
        ["eel"],
    )
    assert view["cases"]["broken"]["rows"][0]["tally"] == "1 of 3 passed, was 3 of 3"


def test_long_outputs_are_truncated_to_show_the_first_difference():
    def add_long_prefix(prompt):
        return "Same start. " * 400 + prompt

    suite = ek.Suite(
        [{"expected_contains": "kind"}], ek.Function(add_long_prefix, prompt="kind"), ek.contains()
    )
    iteration = ek.Iteration(suite)
    iteration.run()
    iteration.run("rude")
    [case] = get_selected_attempt(suite)["cases"]["broken"]["rows"]
    assert (case["before"][-4:], case["after"][-4:]) == ("kind", "rude")


def test_score_table_compares_each_scorer_with_the_comparison_target(suite):
    suite = ek.Suite(
        CASES, suite.task, [ek.exact(), ek.scorer(lambda output: len(output), name="length")]
    )
    iteration = ek.Iteration(suite)
    iteration.run()
    iteration.run("ant")
    assert get_selected_attempt(suite)["scores"] == [
        ["exact", "pass rate", "5", "60.0%", "20.0%", "-40.0 points"],
        ["length", "mean", "5", "2.6", "2.2", "-0.4"],
    ]


def test_column_edit_flags_only_attempts_that_read_the_column(suite):
    def read_hint_column(input, hint, prompt):
        return "yes"

    def create_iteration(hint, task):
        cases = [case | {"hint": hint} for case in CASES]
        return ek.Iteration(ek.Suite(cases, ek.Function(task, prompt="ant"), ek.exact()))

    for task in (
        return_yes_if_in_prompt,
        read_hint_column,
        return_yes_if_in_prompt,
        read_hint_column,
    ):
        create_iteration("old", task).run()
    attempts = create_iteration("new", read_hint_column).attempts.values()
    assert [attempt.has_edited_cases for attempt in attempts] == [False, True, False, True]


def test_attempt_has_a_warning_when_its_cases_were_edited_later(suite):
    ek.Iteration(suite).run()
    ek.Iteration(suite).run(cases="category=insect")
    cases = [case | {"expected": "no"} if case["id"] == "eel" else case for case in CASES]
    edited_suite = ek.Suite(cases, suite.task, ek.exact())
    ek.Iteration(edited_suite).run()
    warnings = [row["warnings"] for row in ek.workbench(edited_suite).view["attempts"]]
    assert warnings == [["cases edited since"], [], []]


def test_scorer_change_is_not_attributed_to_the_prompt(suite):
    ek.Iteration(suite).run("nothing")
    lenient_suite = ek.Suite(CASES, suite.task, ek.scorer(lambda output: True, name="exact"))
    ek.Iteration(lenient_suite).run("nothing at all")
    view = ek.workbench(lenient_suite).view
    assert [row["warnings"] for row in view["attempts"]] == [["other scorers"], []]
    assert "different scorers" in view["selected_attempt"]["caveats"][0]
    change_tile = view["selected_attempt"]["tiles"][1]
    assert (change_tile["value"], change_tile["trend"]) == ("+100.0 points", "unclear")


def test_cost_and_pass_rate_are_unknown_when_all_requests_fail(provider):
    provider.set_replies(MockError(400, "bad request"))
    suite = ek.Suite(CASES, ek.Prompt("claude-haiku-5-5", "Hi."), ek.exact())
    ek.Iteration(suite).run()
    view = ek.workbench(suite).view
    assert (view["attempts"][0]["result"], view["attempts"][0]["warnings"]) == (
        "no result",
        ["5 errored"],
    )
    tiles = {
        tile["name"]: (tile["value"], tile["detail"]) for tile in view["selected_attempt"]["tiles"]
    }
    assert tiles["Cost"] == ("unknown", "5 requests had no answer")
    assert "Median latency" not in tiles


def test_attempt_cancelled_before_any_response_reports_possible_billing(provider):
    all_sent = threading.Barrier(6)
    release_event = threading.Event()
    provider.reply_handler = lambda _: str((all_sent.wait(30), release_event.wait(30)))
    suite = ek.Suite(CASES, ek.Prompt("claude-haiku-5-5", "Hi."), ek.exact())
    handle = ek.Iteration(suite, concurrency=5).start()
    all_sent.wait(30)
    handle.cancel()
    handle.result()
    release_event.set()
    stop_caveat, billing_caveat = get_selected_attempt(suite)["caveats"]
    assert stop_caveat.startswith("Stopped after 0 trials of 5")
    assert billing_caveat.startswith(
        "5 requests went unanswered after being sent, and may be billed"
    )
    assert get_selected_attempt(suite)["scope"] == "5 of the suite's 6 cases planned"
    assert get_selected_attempt(suite)["spending"] == "5 requests failed or cancelled"


def test_holdout_errors_add_a_warning_and_a_caveat(suite_and_error_inputs):
    suite, error_inputs = suite_and_error_inputs
    iteration = ek.Iteration(suite)
    iteration.run()
    error_inputs.add("gar")
    iteration.run_holdout(1)
    view = ek.workbench(suite).view
    assert view["attempts"][0]["warnings"] == ["holdout 1 errored"]
    assert view["selected_attempt"]["caveats"][0].startswith("Holdout: 1 trial errored")


def test_estimate_covers_selected_cases_and_sends_no_request(provider):
    provider.reply_handler = get_user_text
    iteration = ek.Iteration(ek.Suite(CASES, ek.Prompt("claude-haiku-5-5", "Hi."), ek.exact()))
    full_estimate = iteration.estimate()
    fish_estimate = iteration.estimate(cases="category=fish")
    assert (full_estimate.model_calls, fish_estimate.model_calls, provider.requests) == (5, 2, [])
    assert fish_estimate.cost_usd == pytest.approx(full_estimate.cost_usd * 2 / 5)


def test_concurrent_iterations_get_distinct_attempt_numbers(suite):
    start_barrier = threading.Barrier(4)

    def run_attempt(word):
        iteration = ek.Iteration(suite)
        start_barrier.wait(30)
        return iteration.run(word).number

    words = ["ant", "bee", "cod", "eel"]
    with ThreadPoolExecutor(4) as pool:
        prompts_by_number = dict(zip(pool.map(run_attempt, words), words, strict=True))
    assert {
        number: attempt.prompt for number, attempt in ek.Iteration(suite).attempts.items()
    } == prompts_by_number
    assert sorted(prompts_by_number) == [1, 2, 3, 4]


PROMPT_WITH_KEYS = "ant sk-ant-api03-XXXX bee sk-ant-api03-YYYY cod [redacted]\n"
RUN_ATTEMPTS_SCRIPT = """
import sys, evalkit as ek
iteration = ek.Iteration(ek.Suite.load("."))
for prompt in sys.argv[1:]:
    iteration.run(prompt)
"""


def test_store_redaction_never_corrupts_a_restored_prompt():
    prompt_file = Path("prompt.md")
    prompt_file.write_text(PROMPT_WITH_KEYS)
    Path("cases.jsonl").write_text('{"input": "ant", "expected": "ant"}')
    Path("echoing.py").write_text("def echo(input, prompt):\n    return input")
    Path("suite.yaml").write_text(
        "{cases: cases.jsonl, scorers: [exact],"
        " task: {function: 'echoing:echo', system_file: prompt.md}}"
    )
    restorable_prompts = [
        PROMPT_WITH_KEYS,
        f"New. {PROMPT_WITH_KEYS}",
        "Just sk-ant-api03-YYYY",
        "sk-ant-api03-YYYY sk-ant-api03-XXXX",
    ]
    unknown_key_prompt = PROMPT_WITH_KEYS.replace("XXXX", "ZZZZ")
    subprocess.run(
        [sys.executable, "-c", RUN_ATTEMPTS_SCRIPT, *restorable_prompts, unknown_key_prompt],
        check=True,
    )
    iteration = ek.Iteration(ek.Suite.load("."))
    assert [iteration.restore(number).prompt for number in (1, 2, 3, 4)] == restorable_prompts

    redacted_prompt = iteration.restore(5).prompt
    for operation in (
        iteration.save,
        iteration.run,
        lambda text: iteration.save(f"Edited. {text}"),
    ):
        with pytest.raises(ek.ConfigError, match="its attempt had something like a credential"):
            operation(redacted_prompt)
    assert prompt_file.read_text() == PROMPT_WITH_KEYS
    assert iteration.run(unknown_key_prompt).prompt == unknown_key_prompt
    iteration.save("Write [redacted] for each name.")
    store_bytes = b"".join(store_file.read_bytes() for store_file in Path(".evalkit").iterdir())
    assert b"api03" not in store_bytes


def test_holdout_cases_run_only_on_request(suite):
    suite.accept()
    iteration = ek.Iteration(suite)
    assert not any("gar" in ids for ids in iteration.choices().values())
    iteration.run("gar", cases="category=fish")
    assert iteration.run_of(1).trials.case_id.tolist() == ["cod", "eel"]
    assert iteration.holdout_attempts == {}
    assert iteration.run_holdout(1).totals["pass_rate"] == 1
    assert summarize_change(iteration.change(1, holdout=True)) == ("baseline", [], ["gar"])
    assert list(iteration.attempts) == [1]


def test_sample_is_independent_of_case_order():
    cases = [{"id": f"c{n}", "input": "x", "expected": "x"} for n in range(100)]
    forward_sample, reversed_sample = (
        ek.Iteration(ek.Suite(rows, str.lower, ek.exact())).choices()["sample"]
        for rows in (cases, cases[::-1])
    )
    assert forward_sample == reversed_sample
    assert len(set(forward_sample)) == 40


def test_attempts_are_persisted_per_suite(suite):
    ek.Iteration(suite).run("eel")
    suite.run()
    reloaded_iteration = ek.Iteration(suite)
    assert [
        (attempt.number, attempt.prompt) for attempt in reloaded_iteration.attempts.values()
    ] == [(1, "eel")]
    assert reloaded_iteration.run().number == 2
    same_name_suite = ek.Suite(CASES, suite.task, ek.exact(), dir="elsewhere")
    assert ek.Iteration(same_name_suite).attempts == {}


def test_cancelled_attempt_keeps_completed_trials():
    first_saved = threading.Event()
    release_event = threading.Event()

    def return_yes_after_release(input):
        return "yes" if input == "ant" or release_event.wait(30) else "no"

    iteration = ek.Iteration(
        ek.Suite(CASES, return_yes_after_release, ek.exact()), on_trial=lambda _: first_saved.set()
    )
    handle = iteration.start()
    first_saved.wait(30)
    handle.cancel()
    handle.result()
    release_event.set()
    iteration.refresh()
    assert (iteration.attempts[1].complete, iteration.attempts[1].totals["trials"]) == (False, 1)


def test_save_never_overwrites_an_external_edit(suite):
    iteration = ek.Iteration(suite)
    prompt_file = Path("prompt.md")
    iteration.save("one")
    iteration.save("two")
    prompt_file.write_text("theirs")
    with pytest.raises(ek.DataError, match="edited outside"):
        iteration.save("three")
    assert prompt_file.read_text() == "theirs"
    assert iteration.reload_prompt() == "theirs"
    iteration.save("three")
    assert ek.Iteration(suite).saved_prompt == "three"


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text("aé $", max_size=4), max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff"]),
)
def test_save_preserves_line_endings_and_byte_order_mark(
    suite, lines, line_ending, byte_order_mark
):
    prompt_file = Path("prompt.md")
    prompt_file.write_bytes(f"{byte_order_mark}old{line_ending}".encode())
    ek.Iteration(suite).save("\n".join(lines))
    assert prompt_file.read_bytes().decode() == byte_order_mark + line_ending.join(lines)


def test_save_rejects_an_invalid_template():
    Path("prompt.md").write_text("fine")
    suite = ek.Suite(CASES, ek.Prompt("claude-haiku-5-5", Path("prompt.md")), ek.exact())
    with pytest.raises(ek.ConfigError, match="not a column"):
        ek.Iteration(suite).save("{{ nope }}")
    assert Path("prompt.md").read_text() == "fine"


def test_invalid_arguments_raise_descriptive_config_errors(suite):
    with pytest.raises(ek.ConfigError, match="category=fish"):
        ek.Iteration(suite).run(cases="category=fihs")
    with pytest.raises(ek.ConfigError, match="only does not apply"):
        ek.Iteration(suite, only="ant")
    with pytest.raises(ek.ConfigError, match="none to iterate on"):
        ek.Iteration(ek.Suite(CASES[-1:], suite.task, ek.exact()))


def test_label_card_renders_the_rubric_and_omits_the_judge_verdict(provider):
    provider.set_replies({"explanation": "SECRET", "facts": 1})
    judge = ek.judge("Obey {{ policy }}.", criteria={"facts": {0: "Not {{ policy }}", 1: "Fine"}})
    cases = [{"input": "hi", "output": "yo", "policy": "{{ rule 7 }}"}]
    run = ek.Suite(cases, ek.Recorded("output"), judge).run()
    widget = ek.label(run, labeller="model-labelled")
    card = widget.view["card"]
    assert card["rubric"] == "Obey {{ rule 7 }}."
    assert card["criteria"] == [["facts", [(0, "Not {{ rule 7 }}"), (1, "Fine")]]]
    assert "SECRET" not in json.dumps(widget.get_state())
    run.export_labels("sheet.csv")
    assert "Obey {{ rule 7 }}." in Path("sheet.csv").read_text()
