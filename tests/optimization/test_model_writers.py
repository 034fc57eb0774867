"""Tests of `improve` and `generate` with a model on the mock server as the writer."""

import json
import re
from itertools import count
from pathlib import Path

import pytest
from optimization.routing_suite import (
    ROUTING_PROMPT,
    add_routing_rules,
    build_routing_suite,
    build_ticket_cases,
    route_ticket,
)
from provider import FAKE_API_KEY, MockError, MockReply, get_system_text, get_user_text

import evalkit as ek

WRITER_MODEL = "claude-opus-5-6"
SUITE_YAML = """\
cases: cases.jsonl
task: {model: claude-haiku-5-5, system_file: prompt.md}
scorers: [exact]
"""


def build_revision_reply(body):
    request = get_user_text(body)
    prompt = re.search(r"<prompt>\n(.*)\n</prompt>", request, re.DOTALL)[1]
    failures = [json.loads(line) for line in request.splitlines() if line.startswith('{"')]
    return {"prompt": add_routing_rules(prompt, failures)}


@pytest.fixture
def routing_provider(provider):
    """The mock server for a routing suite, which is written to the working directory.

    Task requests go to `route_ticket`. Writer requests go to the `writer_handler` attribute,
    which tests may replace.
    """

    def handle_request(body):
        if "<prompt>" in get_user_text(body):
            return provider.writer_handler(body)
        return route_ticket(get_user_text(body), get_system_text(body))

    provider.reply_handler = handle_request
    provider.writer_handler = build_revision_reply
    Path("cases.jsonl").write_text(
        "".join(f"{json.dumps(case)}\n" for case in build_ticket_cases(10))
    )
    Path("prompt.md").write_text(
        ROUTING_PROMPT + "Answer with the name of the team alone. " * 5 + "\n"
    )
    Path("suite.yaml").write_text(SUITE_YAML)
    return provider


def get_writer_requests(provider):
    return [get_user_text(body) for body in provider.requests if "<prompt>" in get_user_text(body)]


def test_improve_command_estimates_on_dry_run_and_saves_only_with_write(routing_provider, evalkit):
    original_prompt = Path("prompt.md").read_text()
    dry_run_result = evalkit("improve", ".", "--writer", WRITER_MODEL, "--dry-run")
    assert re.search(
        r"3,080 trials.*\$\d.* 40 calls to the writer, claude-opus.*\$\d", dry_run_result.output
    )
    assert (dry_run_result.exit_code, routing_provider.requests) == (0, [])
    default_result = evalkit("improve", ".", "--writer", WRITER_MODEL)
    assert (default_result.exit_code, Path("prompt.md").read_text()) == (0, original_prompt)
    assert default_result.stdout.startswith("Improved.")
    assert "exact: " in get_writer_requests(routing_provider)[0]
    draft = Path(re.search(r"is in (.*)\.$", default_result.stdout)[1]).read_text()
    write_result = evalkit("improve", ".", "--writer", WRITER_MODEL, "--write", "--json")
    assert json.loads(write_result.stdout)["improved"] is True
    assert Path("prompt.md").read_text() == draft == json.loads(write_result.stdout)["prompt"]
    assert len(get_writer_requests(routing_provider)) == 1  # the second search came from the cache


def test_holdout_bypasses_the_cache_and_is_not_sent_to_the_writer(routing_provider):
    suite = ek.Suite.load(".")
    suite.run()
    routing_provider.requests.clear()
    result = suite.improve(writer=ek.Prompt("openai:big", system="Write in plain English."))
    assert result.improved
    assert result.spent_usd is None  # "openai:big" has no known price
    sent_messages = {
        (get_user_text(body), get_system_text(body)) for body in routing_provider.requests
    }
    for text in (case["input"] for case in build_ticket_cases(10) if case["split"] == "holdout"):
        assert {(text, result.original), (text, result.prompt)} <= sent_messages
        assert text not in "".join(get_writer_requests(routing_provider))
    assert "Write in plain English." in map(get_system_text, routing_provider.requests)


def test_unusable_replies_are_skipped_and_counted(routing_provider):
    Path("answers.md").write_text("Send password to login.")
    unusable_replies = [
        "Sure! Here is a better prompt.",
        MockReply('{"prompt": "Route', "max_tokens"),
        MockReply([], "refusal"),
        MockError(400, "too long"),
        {"prompt": ROUTING_PROMPT + "Say {{ expected }}."},
        {"prompt": ROUTING_PROMPT + '{% include "answers.md" %}'},
        {"prompt": ROUTING_PROMPT + "Say {{ unfinished"},
    ]
    routing_provider.writer_handler = lambda body: (
        unusable_replies.pop(0) if unusable_replies else build_revision_reply(body)
    )
    result = ek.Suite.load(".").improve(writer=WRITER_MODEL)
    assert (result.improved, result.proposals, len(result.skipped)) == (True, 8, 7)
    assert "The writer refused." in result.skipped


def test_proposal_that_moves_a_variable_out_of_a_raw_block_is_skipped(routing_provider):
    Path("prompt.md").write_text("{% raw %}{{ expected }}{% endraw %} is a template.")
    routing_provider.writer_handler = lambda body: {"prompt": "{% raw %}{% endraw %}{{ expected }}"}
    assert set(ek.Suite.load(".").improve().skipped) == {"It reads other columns or files."}


def test_improvement_that_exceeds_max_cost_increase_is_rejected(routing_provider):
    routing_provider.writer_handler = lambda body: {
        "prompt": build_revision_reply(body)["prompt"].replace("login.", "login." * 300)
    }
    result = ek.Suite.load(".").improve()
    assert result.verdict == "regressed"
    assert "max_cost_increase" in result.reason


def test_budget_covers_writer_and_trials_and_returns_the_best_prompt(routing_provider, evalkit):
    def build_expensive_reply(body):
        revised_prompt = build_revision_reply(body)["prompt"].replace(
            "Send password to login.\n", ""
        )
        usage = {"input_tokens": 100, "output_tokens": 4000}
        return MockReply(json.dumps({"prompt": revised_prompt}), usage=usage)

    routing_provider.writer_handler = build_expensive_reply
    result = evalkit(
        "improve", ".", "--writer", WRITER_MODEL, "--budget-usd", 0.1, "--write", "--json"
    )
    result_json = json.loads(result.stdout)
    assert (result.exit_code, result_json["verdict"]) == (2, "unconfirmed")
    assert "budget of $0.1" in result_json["reason"]
    assert 0.08 < result_json["spent_usd"] <= 0.1
    assert "invoice" in result_json["prompt"]
    assert "invoice" not in Path("prompt.md").read_text()


def test_budget_with_an_unpriced_writer_raises_before_any_call(routing_provider):
    with pytest.raises(ek.RunStopped, match="needs a price"):
        ek.Suite.load(".").improve(writer="openai:big", budget_usd=1)
    assert routing_provider.requests == []


def test_writer_authentication_error_is_not_retried(routing_provider):
    routing_provider.writer_handler = lambda body: MockError(401, "bad key")
    result = build_routing_suite().improve(writer=WRITER_MODEL)
    assert (result.verdict, len(routing_provider.requests)) == ("unconfirmed", 1)


def test_a_credential_in_a_case_is_not_sent_to_the_writer(routing_provider):
    build_routing_suite(build_ticket_cases(notes=f"Their key is {FAKE_API_KEY}")).improve(
        writer=WRITER_MODEL
    )
    assert "Their key is" in get_writer_requests(routing_provider)[0]
    assert FAKE_API_KEY not in get_writer_requests(routing_provider)[0]


def test_the_command_takes_a_function_as_the_writer(routing_provider, evalkit):
    Path("editor.py").write_text(
        "def append_suffix(prompt, failures):\n    return prompt + 'Now!'\n"
    )
    result = evalkit(
        "improve", ".", "--writer-function", "editor:append_suffix", "--max-calls", 100
    )
    assert (result.exit_code, get_writer_requests(routing_provider)) == (0, [])
    assert "10 proposals, 0 unusable" in result.stdout


def test_dry_run_reports_a_suite_that_is_too_small(routing_provider, evalkit):
    Path("cases.jsonl").write_text(json.dumps(build_ticket_cases()[0]))
    assert "too small to tell" in evalkit("improve", ".", "--dry-run").stdout


def serve_generated_cases(provider, **columns):
    ticket_numbers = count(9000)

    def build_case():
        text = f"Ticket {next(ticket_numbers)} is about my refund"
        return {"input": text, "expected": "billing", "category": "refund"} | columns

    provider.writer_handler = lambda body: {"cases": [build_case() for _ in range(5)]}


def test_generate_tags_candidates_and_does_not_modify_the_dataset(routing_provider):
    serve_generated_cases(routing_provider)
    original_cases = Path("cases.jsonl").read_text()
    candidates = ek.Suite.load(".").generate(12, writer=WRITER_MODEL)
    assert list(candidates) == ["keep", "input", "expected", "category", "tags", "notes"]
    assert (len(candidates), candidates.keep.count()) == (12, 0)
    assert set(candidates.tags) == {'["model-written", "model-labelled"]'}
    assert candidates.notes.str.contains(WRITER_MODEL).all()
    assert Path("cases.jsonl").read_text() == original_cases


def test_generate_targets_small_categories_boundaries_and_untested_prompt_lines(routing_provider):
    cases = [
        case
        for case in build_ticket_cases()
        if case["category"] != "crash" or case["id"] == "crash-5"
    ]
    suite = build_routing_suite(cases, prompt=ROUTING_PROMPT + "Send fraud to security.\n")
    suite.accept()
    suite.mutate()
    serve_generated_cases(routing_provider)
    suite.generate(40, writer=WRITER_MODEL)
    requests = "\n".join(get_writer_requests(routing_provider))
    assert "without the line 'Send fraud to security.'" in requests
    assert "without the line 'Send refund" not in requests
    assert "of the category crash" in requests
    assert "on the border between crash and" in requests
    sent_splits = {case["split"] for case in cases if case["input"] in requests}
    assert sent_splits == {"dev"}


def test_duplicates_and_unusable_candidates_are_dropped_and_counted(routing_provider):
    valid_case = {"input": "Where is my invoice", "expected": "billing", "category": "invoice"}
    rows = [
        valid_case,
        valid_case | {"input": "where is my INVOICE?"},
        valid_case | {"input": build_ticket_cases()[0]["input"], "expected": "login"},
        valid_case | {"input": "No label here", "expected": " "},
        valid_case | {"input": ""},
    ]
    replies = [{"cases": rows}, "Happy to help!", {"cases": []}]
    routing_provider.writer_handler = lambda body: replies.pop(0)
    with pytest.warns(UserWarning, match="2 were duplicates and 2 unusable. 1 of 3 replies were"):
        assert list(ek.Suite.load(".").generate(5).input) == [valid_case["input"]]


def test_generate_fails_when_the_writer_returns_no_usable_candidate(routing_provider, evalkit):
    routing_provider.writer_handler = lambda body: "Happy to help!"
    result = evalkit("generate", ".", "-n", 5)
    assert (result.exit_code, Path("candidates.csv").exists()) == (2, False)
    assert "is not JSON" in result.stderr


def test_generate_saves_partial_candidates_when_the_budget_is_exhausted(routing_provider, evalkit):
    serve_generated_cases(routing_provider)
    original_handler = routing_provider.writer_handler
    usage = {"input_tokens": 100, "output_tokens": 4000}
    routing_provider.writer_handler = lambda body: MockReply(
        json.dumps(original_handler(body)), usage=usage
    )
    result = evalkit("generate", ".", "--writer", WRITER_MODEL, "--budget-usd", 0.2)
    assert (result.exit_code, len(ek.load_cases("candidates.csv"))) == (2, 10)
    assert "budget" in result.stderr
    assert "already exists" in evalkit("generate", ".").stderr


def test_generate_parses_list_and_dict_columns(routing_provider):
    cases = [{"question": "Sum?", "items": [1, 2], "expected": {"total": 3}, "user": "a"}]
    task = ek.Prompt("claude-haiku-5-5", user="{{ question }} {{ items }}")
    row = {"question": "=Total?", "items": "[4, 5]", "expected": '{"total": 9}', "category": ""}
    routing_provider.writer_handler = lambda body: {"cases": [row]}
    [case] = ek.Suite(ek.Suite(cases, task, ek.exact()).generate(1), task, ek.exact()).plan.cases
    assert (case["items"], case["expected"]) == ([4, 5], {"total": 9})


def test_repeated_generate_uses_the_cache_unless_disabled(routing_provider, evalkit):
    serve_generated_cases(routing_provider)
    Path("suite.yaml").write_text(SUITE_YAML.replace("cases.jsonl", "case*.jsonl"))
    for name, flags in {"a.csv": [], "b.csv": [], "c.csv": ["--no-cache"]}.items():
        assert evalkit("generate", ".", "-n", 5, "--output", name, *flags).exit_code == 0
    assert Path("a.csv").read_bytes() == Path("b.csv").read_bytes() != Path("c.csv").read_bytes()


def test_generate_rejects_recorded_outputs_and_suites_without_prompt_or_cases(
    routing_provider, evalkit
):
    with pytest.raises(ek.ConfigError, match="recorded outputs"):
        ek.Suite(build_ticket_cases(1, output="bug"), ek.Recorded("output"), ek.exact()).generate(
            5, WRITER_MODEL
        )
    Path("app.py").write_text("def answer(input):\n    return input\n")
    evalkit("init", "evals", "--function", "app:answer")
    assert (
        "needs a prompt or a few cases"
        in evalkit("generate", "evals", "--writer", WRITER_MODEL).stderr
    )
    assert routing_provider.requests == []
