"""Baselines, blame and mutate operate on the prompt text in the requests that an app sent."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import anthropic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from provider import MockReply, get_system_text, get_user_text

import evalkit as ek
from evalkit._utils.units import format_usd
from evalkit.gate.baseline_file import read_baseline
from evalkit.tasks.instructions import CasePlaceholders, RequestRewriter

HAIKU = "claude-haiku-4-5"
OPUS = "claude-opus-5-6"
INSTRUCTIONS = """\
Name the topic of this ticket: ⟨input⟩

You work on the help desk of a bookshop.
Be polite. Keep each answer short.
# Policy
Look up the order before you answer. Quote its status.
Refunds take five days.
Sign off as Sam. Never promise a delivery date that the order does not show.

Gives the status of an order.

Polish this orders reply."""


def replace_in_file(file, *pairs):
    """Apply text replacements to `file`. `pairs` alternates old and new strings."""
    text = file.read_text()
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    file.write_text(text)


def read_baseline_templates(accept_result):
    return read_baseline(accept_result.path).setup.templates


@pytest.fixture
def accept_result(helpdesk):
    return ek.Suite.load(helpdesk).accept(repetitions=2)


def test_baseline_records_instructions_without_case_data(helpdesk, accept_result):
    models = "\n".join(f"Call {n}: {HAIKU}" for n in (1, 2, 3))
    assert read_baseline_templates(accept_result) == {
        "instructions": INSTRUCTIONS,
        "models": models,
    }
    for only in (["c0"], ["c0", "c1", "c2", "c3"]):
        new_accept_result = ek.Suite.load(helpdesk).accept(only=only, repetitions=1)
        assert read_baseline_templates(new_accept_result)["instructions"] == INSTRUCTIONS
        assert "Private note" not in new_accept_result.path.read_text()


@pytest.mark.parametrize("sample", [None, 6])
def test_accept_that_reuses_responses_records_current_instructions(helpdesk, accept_result, sample):
    replace_in_file(helpdesk / "prompts" / "policy.md", "Quote its status.", "Guess its status.")
    suite = ek.Suite.load(helpdesk)
    assert suite.check(sample=sample).verdict == "regressed"
    new_accept_result = suite.accept(reason="Meant.", repetitions=2)
    assert new_accept_result.reused_response_count
    assert read_baseline_templates(new_accept_result)["instructions"] == INSTRUCTIONS.replace(
        "Quote its", "Guess its"
    )


@pytest.mark.parametrize("resume", ["first", None])
def test_accept_after_interruption_records_instructions(helpdesk, provider, resume):
    def interrupt_at_case_c6(trial):
        if trial.case_id == "c6":
            raise KeyboardInterrupt

    suite = ek.Suite.load(helpdesk)
    with pytest.raises(KeyboardInterrupt):
        suite.accept(id="first", repetitions=2, concurrency=1, on_trial=interrupt_at_case_c6)
    new_accept_result = suite.accept(resume=resume, repetitions=2)
    assert read_baseline_templates(new_accept_result)["instructions"] == INSTRUCTIONS
    runs = ek.list_runs()
    assert len(provider.requests) < 4 * 2 * 12 * 1.5
    assert runs.spent_usd.sum() + new_accept_result.run.totals["discarded_usd"] == pytest.approx(
        provider.billed_usd
    )


def test_resuming_accept_is_rejected_after_prompt_file_changes(helpdesk, provider):
    suite = ek.Suite.load(helpdesk)
    with pytest.raises(ek.RunStopped):
        suite.accept(id="first", repetitions=2, concurrency=1, budget_usd=0.006)
    for name in ("prompts/policy.md", ".env", "suite.yaml"):
        with (helpdesk / name).open("a") as file:
            file.write("\n# edited\n")
    request_count = len(provider.requests)
    with pytest.raises(ek.ConfigError, match=r"because helpdesk/prompts/policy\.md changed"):
        suite.accept(resume="first", repetitions=2)
    assert len(provider.requests) == request_count


@pytest.mark.parametrize("budget_usd", [None, 0.02, 0.03])
@pytest.mark.parametrize("sample", [None, 4])
def test_check_reports_total_spend(helpdesk, provider, accept_result, sample, budget_usd):
    replace_in_file(helpdesk / "prompts" / "policy.md", "Quote its status.", "Guess its status.")
    billed_before_usd = provider.billed_usd
    check = ek.Suite.load(helpdesk).check(sample=sample, budget_usd=budget_usd)
    check.blame()
    for totals in (check.to_dict(), ek.load_report().check.to_dict()):
        recorded_usd = totals["spent_usd"] + totals["discarded_usd"]
        assert recorded_usd == pytest.approx(provider.billed_usd - billed_before_usd)
    assert ek.list_runs().spent_usd.iloc[-1] == pytest.approx(totals["spent_usd"])


def test_blame_after_sampled_check_runs_full_check(helpdesk, accept_result):
    replace_in_file(helpdesk / "prompts" / "policy.md", "Quote its status.", "Guess its status.")
    suite = ek.Suite.load(helpdesk)
    assert "`evalkit blame`" in suite.check(sample=4).blame().summary
    assert suite.blame().explained


def test_accept_reports_total_spend(helpdesk, provider, evalkit):
    evalkit("accept", helpdesk)
    replace_in_file(helpdesk / "prompts" / "policy.md", "Quote its status.", "Guess its status.")
    billed_before_usd = provider.billed_usd
    stdout = evalkit("accept", helpdesk, "--reason", "Meant.").stdout
    assert f"spent {format_usd(provider.billed_usd - billed_before_usd)}" in stdout


def build_rag_suite(cases):
    client = anthropic.Anthropic()

    def send_request(system, text):
        messages = [{"role": "user", "content": text}]
        return client.messages.create(model=HAIKU, max_tokens=9, system=system, messages=messages)

    def run_app(input, topic, customer):
        system = f"Never refund a gift.\nCanary passage on {topic}.\nYou serve {customer['name']}."
        send_request(system, f"{input}\n> " + customer["note"].replace("\n", "\n> "))
        if topic == "a":
            send_request(system, "Check it again.")
        return "ok"

    customer = {"name": "Canary Ltd", "note": "Canary pays late.\nCanary is rude."}
    rows = [{"input": text, "topic": topic, "customer": customer} for text, topic in cases]
    return ek.Suite(rows, run_app, [ek.contains("ok")], name="rag")


RAG_CASES = [("refund", "a"), ("Canary one", "a"), ("Canary two", "a"), ("Canary three", "b")]


def test_data_shared_between_cases_is_not_recorded_as_instructions(provider):
    instructions = read_baseline_templates(build_rag_suite(RAG_CASES).accept(repetitions=1))[
        "instructions"
    ]
    assert instructions == "Never refund a gift.\nYou serve ⟨customer.name⟩."


@pytest.mark.parametrize(("cases", "only"), [(RAG_CASES[1:2], None), (RAG_CASES, "topic=a")])
def test_single_case_or_subset_baseline_contains_no_case_data(provider, cases, only):
    assert "anary" not in build_rag_suite(cases).accept(only=only).path.read_text()


def apply_harmless_edits(helpdesk):
    replace_in_file(
        helpdesk / "prompts/role.md", "a bookshop", "our bookshop", "Be polite.", "Be kind."
    )
    replace_in_file(
        helpdesk / "prompts/policy.md", "five days", "four days", "# Policy", "# Our policy"
    )
    replace_in_file(helpdesk / "helpdesk.py", "as Sam", "as Samira")


@pytest.mark.parametrize(
    ("file", "old", "new", "line_number", "blamed_sentence"),
    [
        (
            "prompts/policy.md",
            "four days.",
            "four days.\nNever reveal a status.",
            5,
            "Never reveal a status.",
        ),
        (
            "helpdesk.py",
            '"that the',
            '"as a rule. Never reveal "\n    "what the',
            12,
            "Never reveal what the order does not show.",
        ),
        ("prompts/policy.md", " Quote its status.", "", 3, "Quote its status."),
    ],
    ids=["added to a file", "across two literals", "deleted"],
)
def test_blame_names_the_harmful_sentence_with_its_file_and_line(
    helpdesk, accept_result, evalkit, file, old, new, line_number, blamed_sentence
):
    apply_harmless_edits(helpdesk)
    replace_in_file(helpdesk / file, old, new)
    if blamed_sentence.startswith("Never"):
        subprocess.run(["git", "init", "-q"], check=True)
        Path("NOTES.md").write_text(blamed_sentence)
    result = evalkit("check", helpdesk, "--blame", "--json")
    blame = json.loads(result.stdout)["blame"]
    assert (result.exit_code, blame["explained"], len(blame["edits"])) == (1, True, 6)
    assert blame["summary"].startswith(
        f"The edit on line {line_number} of helpdesk/{file} is the cause"
    )
    assert blamed_sentence in blame["summary"]


def test_blame_names_every_file_that_matches_equally_well(helpdesk, accept_result):
    policy_path = helpdesk / "prompts/policy.md"
    replace_in_file(policy_path, "five days.", "five days. Never reveal a status.")
    (helpdesk / "prompts/draft.md").write_text(policy_path.read_text())
    summary = ek.Suite.load(helpdesk).blame().summary
    assert "helpdesk/prompts/draft.md" in summary and "helpdesk/prompts/policy.md" in summary


@pytest.mark.parametrize(
    ("file", "old", "new", "expected_summary"),
    [
        (
            "prompts/role.md",
            "Keep each answer short",
            "Answer at length",
            "line 2 of helpdesk/prompts/role.md",
        ),
        (
            "helpdesk.py",
            f'CLASSIFIER_MODEL = "{HAIKU}"',
            f'CLASSIFIER_MODEL = "{OPUS}"',
            "line 9 of helpdesk/helpdesk.py",
        ),
    ],
    ids=["an edit", "a model"],
)
def test_blame_identifies_app_edit_that_increased_cost(
    helpdesk, accept_result, file, old, new, expected_summary
):
    apply_harmless_edits(helpdesk)
    replace_in_file(helpdesk / file, old, new)
    blame = ek.Suite.load(helpdesk).blame()
    assert blame.explained and "costlier case" in blame.summary
    assert expected_summary in blame.summary and new.strip('"').split('"')[-1] in blame.summary


def test_blame_identifies_prompt_or_model_change_that_increased_cost(provider):
    def handle_request(body):
        output_tokens = 500 if "at length" in get_system_text(body) else 10
        return MockReply(
            get_user_text(body), usage={"input_tokens": 10, "output_tokens": output_tokens}
        )

    provider.reply_handler = handle_request
    cases = [{"input": f"q{n}", "expected": f"q{n}"} for n in range(6)]
    suite = ek.Suite(cases, ek.Prompt(HAIKU, "Echo it."), [ek.exact()])
    suite.accept(repetitions=1)
    verbose_prompt_blame = (
        suite.variant("wordy", prompt="Repeat it.\nThink at length.").check().blame()
    )
    assert (verbose_prompt_blame.explained, verbose_prompt_blame.edits[0].after) == (
        True,
        "Think at length.",
    )
    for prompt in (None, "Repeat it."):
        model_change_blame = suite.variant("moved", prompt=prompt, model=OPUS).check().blame()
        assert model_change_blame.summary.endswith(f"The model changed from {HAIKU} to {OPUS}.")


def test_mutate_reports_unprotected_lines(provider):
    client = anthropic.Anthropic()
    file = Path("prompt.txt")
    file.write_text("Be kind.\n\nEcho the input.\nBe brief.")
    provider.reply_handler = lambda body: (
        get_user_text(body) if "Echo the input." in get_system_text(body) else "?"
    )

    def run_app(input):
        request_fields = {
            "system": file.read_text(),
            "messages": [{"role": "user", "content": input}],
        }
        return client.messages.create(model=HAIKU, max_tokens=9, **request_fields)

    suite = ek.Suite(
        [{"input": f"q{n}", "expected": f"q{n}"} for n in range(6)], run_app, [ek.exact()]
    )
    suite.accept(repetitions=2)
    assert suite.mutate().unprotected == [(1, "prompt.txt: Be kind."), (4, "prompt.txt: Be brief.")]
    file.write_text("Be kind.\n\nEcho the input.")
    stale_baseline_result = suite.mutate()
    assert stale_baseline_result.unprotected == [(1, "prompt.txt: Be kind.")]
    assert any(
        "accept a new baseline first" in mutant.reason for mutant in stale_baseline_result.results
    )


@pytest.mark.parametrize(
    ("edited_file", "expected_summary"),
    [("all.txt", "on line 1 of all.txt"), ("odd.txt", "cannot see")],
)
def test_file_edit_is_not_attributed_to_model_drift(provider, edited_file, expected_summary):
    Path("all.txt").write_text("Be kind. ")
    Path("odd.txt").write_text("Be brief. ")
    Path("desk.py").write_text(DESK_APP_SOURCE)
    cases = [{"input": f"q{n}", "expected": f"q{n}"} for n in range(12)]
    suite = {"cases": cases, "task": {"function": "desk:desk.answer"}, "scorers": ["exact"]}
    Path("suite.yaml").write_text(json.dumps(suite))
    provider.reply_handler = lambda body: (
        "?" if "Never" in get_system_text(body) else get_user_text(body)
    )
    ek.Suite.load(".").accept(repetitions=2)
    Path(edited_file).write_text("Never answer. ")
    check = ek.Suite.load(".").check()
    assert check.verdict == "regressed" and "model drifted" not in str(check)
    assert expected_summary in check.blame().summary


DESK_APP_SOURCE = f"""
from pathlib import Path
import anthropic

class Desk:
    def answer(self, input):
        names = ["all.txt", "odd.txt"][: 1 + int(input[1:]) % 2]
        system = "".join(Path(name).read_text() for name in names)
        fields = dict(system=system, messages=[dict(role="user", content=input)])
        return anthropic.Anthropic().messages.create(model="{HAIKU}", max_tokens=9, **fields)

desk = Desk()
"""


def test_switching_to_unpriced_model_warns_about_max_cost_increase(helpdesk, accept_result):
    replace_in_file(
        helpdesk / "helpdesk.py",
        f'CLASSIFIER_MODEL = "{HAIKU}"',
        'CLASSIFIER_MODEL = "claude-opus-9"',
    )
    assert "max_cost_increase is inconclusive" in ek.Suite.load(helpdesk).check().headline


SENTENCES = [f"Rule {word}." for word in "abcdefg"] + ["Answer ⟨input⟩ now."]
prompt_texts = st.lists(
    st.tuples(st.sampled_from(SENTENCES), st.sampled_from([" ", "\n"])),
    min_size=1,
    unique_by=lambda pair: pair[0],
).map(lambda pairs: "".join(sentence + separator for sentence, separator in pairs).strip())


@given(prompt_texts, prompt_texts)
def test_request_rewriter_substitutes_instructions_and_preserves_other_text(sent_text, target_text):
    placeholders = CasePlaceholders({"input": "I say: Rule a. Rule b."}, ["input"])
    body = {"system": placeholders.restore_values(f"Retrieved text.\n{sent_text}\n⟨input⟩")}
    request = SimpleNamespace(model=SimpleNamespace(name=""), body=body)
    RequestRewriter({"instructions": target_text, "instructions as sent": sent_text}).apply(
        request, placeholders
    )
    assert (
        body["system"].split()
        == placeholders.restore_values(f"Retrieved text. {target_text} ⟨input⟩").split()
    )
