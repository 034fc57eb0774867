"""The gate, tested through the public `Suite` API."""

from collections import Counter
from pathlib import Path

import pytest
from gate.git_project import run_git
from provider import MockError, MockReply, get_system_text, get_user_text

import evalkit as ek

SECRET = "sk-ant-CANARY-42"
MODEL = "claude-sonnet-5-6"
JUDGE_MODEL = "claude-haiku-5-5"


def build_cases(case_count=20, **columns):
    return [
        {"id": f"c{i}", "input": str(i), "expected": "yes", **columns} for i in range(case_count)
    ]


def answer_yes(input):
    return "yes"


def answer_no(input):
    return "no"


def build_flaky_task(period):
    """Return a task that fails each case once per `period` calls, offset by the case index."""
    call_counts = Counter()

    def answer(input):
        call_counts[input] += 1
        return "yes" if (call_counts[input] + int(input)) % period else "no"

    return answer


def build_suite(cases=None, task=answer_yes, scorers=None, **options):
    return ek.Suite(cases or build_cases(), task, scorers or [ek.exact()], **options)


def create_initial_commit():
    run_git("init", "-b", "main")
    run_git("add", "-A")
    run_git("commit", "-m", "change")


def assert_accept_needs_reason(changed_suite):
    with pytest.raises(ek.BaselineError, match=r"is a regression.*--reason"):
        changed_suite.accept()


@pytest.mark.parametrize("vote", ["majority", "any", "all"])
def test_accept_rejects_a_drop_that_check_blocks_under_every_vote(vote):
    build_suite(vote=vote).accept()
    flaky_suite = build_suite(task=build_flaky_task(4), vote=vote)
    assert flaky_suite.check().verdict == "regressed"
    assert_accept_needs_reason(flaky_suite)


def test_accept_is_as_strict_as_check():
    cases = [
        case | {"category": "small" if case["id"] == "c0" else "large"} for case in build_cases(60)
    ]
    build_suite(cases).accept()
    changed_suite = build_suite(
        cases, lambda input: "no" if input == "0" else "yes", gate={"strict": True}
    )
    assert changed_suite.check().verdict == "regressed"
    assert_accept_needs_reason(changed_suite)


@pytest.mark.parametrize(
    ("columns", "exact_options"),
    [({"scorers": ["exact"]}, {}), ({"expected": "yes "}, {}), ({}, {"ignore_case": True})],
)
def test_case_or_scorer_edit_does_not_hide_a_task_regression(columns, exact_options):
    any_text_scorer = ek.regex(".")
    build_suite(scorers=[ek.exact(), any_text_scorer]).accept()
    scorers = [ek.exact(**exact_options), *([] if "scorers" in columns else [any_text_scorer])]
    assert_accept_needs_reason(build_suite(build_cases(**columns), answer_no, scorers))


def test_relabelling_alone_needs_no_reason():
    build_suite().accept()
    relabelled_suite = build_suite(build_cases(expected="no"))
    assert "stale" in relabelled_suite.check().reasons[0]
    relabelled_suite.accept()
    assert relabelled_suite.check()


@pytest.mark.parametrize("edit", [{"expected_excludes": None}, {"scorers": ["exact"]}])
def test_base_reports_a_scorer_removed_from_a_case(edit):
    cases = build_cases(expected_excludes="sorry")
    scorers = [ek.exact(), ek.excludes()]
    build_suite(cases, scorers=scorers).accept()
    create_initial_commit()
    cases[3] |= edit
    weakened_suite = build_suite(cases, scorers=scorers)
    weakened_suite.accept()
    assert weakened_suite.check(base="main").notes[:2] == [
        "Since main, 1 case was edited: c3.",
        "No reason was given.",
    ]


def test_column_newly_read_by_the_task_is_tracked_only_after_accept():
    build_suite(build_cases(tier="gold")).accept()
    create_initial_commit()

    def answer_by_tier(input, tier):
        return "yes" if tier else "no"

    assert build_suite(build_cases(tier="gold"), answer_by_tier).check()
    build_suite(build_cases(tier="gold"), answer_by_tier).accept()
    assert (
        "edited"
        not in build_suite(build_cases(tier="gold"), answer_by_tier).check(base="main").notes[0]
    )
    assert (
        "'tier' changed" in build_suite(build_cases(tier="free"), answer_by_tier).check().reasons[0]
    )


@pytest.mark.parametrize("model", [MODEL, "openai:house-7"])
def test_calling_a_model_for_more_cases_is_a_cost_increase(provider, model):
    provider.reply_handler = lambda body: "yes"

    def build_escalating_suite(model_case_count):
        def answer(input):
            return ek.Prompt(model)(input) if int(input) < model_case_count else "yes"

        return build_suite(build_cases(8), answer)

    build_escalating_suite(2).accept()
    assert build_escalating_suite(3).check()
    assert "+300%" in " ".join(build_escalating_suite(8).check().reasons)


def test_cost_is_skipped_when_only_new_cases_are_run(provider):
    provider.reply_handler = lambda body: "yes"
    build_suite(build_cases(1), ek.Prompt(MODEL)).accept()
    check = build_suite(build_cases(2), ek.Prompt(MODEL), gate={"max_cost_increase": 0.2}).check(
        only="c1"
    )
    assert check, check.reasons


def test_cold_prompt_cache_is_not_a_cost_increase(provider):
    provider.reply_handler = lambda body: "yes"
    long_prompt_suite = build_suite(build_cases(2), ek.Prompt(MODEL, system="Be right. " * 2000))
    long_prompt_suite.accept()
    provider.cached_prefixes.clear()
    assert long_prompt_suite.check(gate={"max_cost_increase": 0})


@pytest.mark.parametrize("strict", [False, True])
def test_stopped_retries_make_the_check_invalid(provider, strict):
    provider.reply_handler = lambda body: "yes"
    suite = build_suite(build_cases(4), ek.Prompt(MODEL), gate={"strict": strict})
    suite.accept()
    provider.set_replies("no", "yes", "yes", "yes", MockError(401))
    check = suite.check(concurrency=1)
    assert check.verdict == "invalid"
    assert "needed more trials" in check.reasons[0]


def test_drift_note_suggests_accept_all(provider):
    provider.reply_handler = lambda body: MockReply("yes", model="then")
    suite = build_suite(build_cases(3), ek.Prompt(MODEL))
    suite.accept()
    provider.reply_handler = lambda body: MockReply("no", model="now")
    check = suite.check()
    assert "then answered then, and now now" in " ".join(check.notes)
    assert "accept(all=True, reason='why')" in check.next_steps[0]
    suite.accept(all=True, reason="The model was retired.")
    assert suite.check()


@pytest.mark.parametrize("vote", ["majority", "any", "all"])
@pytest.mark.parametrize("case_count", [1, 3])
def test_regressions_are_detected_in_tiny_suites_with_repetitions(case_count, vote):
    stable_suite = build_suite(build_cases(case_count), repetitions=3, vote=vote)
    stable_suite.accept()
    assert stable_suite.check()
    assert stable_suite.variant("broken", task=answer_no).check().verdict == "regressed"
    flaky_check = stable_suite.variant("unsteady", task=build_flaky_task(3)).check(
        gate={"strict": True}
    )
    assert flaky_check.verdict == "regressed"


def test_credentials_are_redacted_from_the_baseline_and_the_comparison(provider, monkeypatch):
    provider.reply_handler = lambda body: f"{get_system_text(body)} {get_user_text(body)}"
    cases = build_cases(1, input=SECRET, expected=SECRET, category=SECRET)
    suite_with_secrets = build_suite(cases, ek.Prompt(MODEL, system=SECRET))
    suite_with_secrets.accept()
    monkeypatch.setenv("SHOP_TOKEN", "shop-CANARY-1")
    path = suite_with_secrets.accept(reason=f"{SECRET} shop-CANARY-1").path
    assert "CANARY" not in path.read_text()
    check = suite_with_secrets.check()
    assert check
    assert "CANARY" not in check.comparison.cases.expected[0]


def test_crlf_checkout_does_not_make_the_baseline_stale(provider):
    provider.reply_handler = lambda body: {"explanation": "Fine.", "verdict": "pass"}
    files = {
        "suite.yaml": f"cases: cases.csv\ntask: {{model: {MODEL}, system_file: prompt.md}}\n"
        f"scorers:\n  - judge: {{rubric: tone.md, model: {JUDGE_MODEL}}}\n",
        "cases.csv": 'input\n"two\nlines"\n',
        "prompt.md": "Be right.\nBe brief.\n",
        "tone.md": "It is kind.\nIt is calm.\n",
    }
    Path("unix").mkdir()
    for name, text in files.items():
        Path("unix", name).write_text(text)
    ek.Suite.load("unix").accept()
    Path("unix").rename("old")
    Path("unix").mkdir()
    for file in Path("old").iterdir():
        Path("unix", file.name).write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert ek.Suite.load("unix").check()
    assert ek.Suite.load("unix").accept().run is None


def test_a_tolerated_error_is_reported(provider):
    provider.reply_handler = lambda body: "yes"
    suite = build_suite(build_cases(2), ek.Prompt(MODEL), gate={"max_errors": 1})
    suite.accept()
    provider.set_replies(MockError(400), "yes")
    check = suite.check()
    assert check
    assert "1 trial errored" in " ".join(check.notes)


@pytest.mark.parametrize(
    ("output", "fail_reply_count", "verdict"),
    [("old", 1, "pass"), ("new", 1, "pass"), ("old", 99, "regressed")],
)
def test_judge_failure_on_a_recorded_output_blocks_only_if_it_persists(
    provider, output, fail_reply_count, verdict
):
    def build_judged_suite(output):
        return build_suite(build_cases(6, output=output), ek.Recorded(), [ek.judge("It is kind.")])

    pass_reply, fail_reply = (
        {"explanation": "So.", "verdict": judge_verdict} for judge_verdict in ("pass", "fail")
    )
    provider.set_replies(pass_reply)
    build_judged_suite("old").accept()
    provider.set_replies(*[fail_reply] * fail_reply_count, pass_reply)
    assert build_judged_suite(output).check(concurrency=1).verdict == verdict


def test_blame_and_mutate_handle_template_blocks(provider):
    provider.reply_handler = lambda body: "no" if "wrong" in get_system_text(body) else "yes"
    template = "Hello.\n{{% if tier %}}\n{}\n{{% endif %}}"
    suite = build_suite(build_cases(9, tier="gold"), ek.Prompt(MODEL, system="Hello."))
    suite.accept(repetitions=1)
    blame = suite.variant("bad", prompt=template.format("Be wrong.")).check().blame()
    assert blame.explained
    assert blame.edits[0].after == "Be wrong."
    mutation = suite.variant("good", prompt=template.format("Be kind.")).mutate()
    assert mutation.unprotected == [(1, "Hello."), (3, "Be kind.")]
