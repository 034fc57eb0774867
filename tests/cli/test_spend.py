"""Every operation reports and stores what the provider billed for it, however it ends."""

import json
from pathlib import Path

import pytest
from provider import MockError, get_system_text

import evalkit as ek
from evalkit._utils.units import format_usd

MODEL = "claude-haiku-4-5"
HARMFUL_PROMPT = "Answer no.\nBe brief."


@pytest.fixture(autouse=True)
def accepted_suite(provider):
    cases = [{"input": f"q{index}", "expected": "yes"} for index in range(8)]
    task = {"model": MODEL, "system_file": "prompt.md", "max_tokens": 20}
    Path("prompt.md").write_text("Answer yes.\nBe brief.")
    Path("suite.yaml").write_text(json.dumps({"cases": cases, "task": task, "scorers": ["exact"]}))
    provider.reply_handler = lambda body: "yes" if "yes" in get_system_text(body) else "no"
    ek.Suite.load(".").accept()
    ek.prune(0)
    provider.usage_records.clear()


def assert_stored_spend_equals_bill(provider):
    runs = ek.list_runs()
    assert provider.billed_usd > 0
    assert runs.spent_usd.sum() + runs.discarded_usd.sum() == pytest.approx(provider.billed_usd)


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code"),
    [
        (["run"], 0),
        (["run", "--model", MODEL, "--model", "claude-sonnet-5-6"], 0),
        (["run", "--budget-usd", 0.0006], 2),
        (["accept"], 2),
        (["check", "--blame"], 1),
        (["check", "--sample", 2], 1),
        (["blame"], 0),
        (["mutate"], 0),
        (["mutate", "--budget-usd", 0.002], 2),
    ],
    ids=str,
)
def test_command_reports_and_stores_its_spend(evalkit, provider, arguments, expected_exit_code):
    if "mutate" not in arguments:
        Path("prompt.md").write_text(HARMFUL_PROMPT)
    result = evalkit(*arguments, ".", "--json")
    assert result.exit_code == expected_exit_code, result.output
    assert f"this command spent {format_usd(provider.billed_usd)}." in result.stderr
    assert json.loads(result.stdout)["spent_usd"] == pytest.approx(provider.billed_usd)
    assert_stored_spend_equals_bill(provider)


def test_blame_of_a_stored_check_reports_only_its_own_spend(provider):
    Path("prompt.md").write_text(HARMFUL_PROMPT)
    suite = ek.Suite.load(".")
    check_usd = suite.check().to_dict()["spent_usd"]
    assert provider.billed_usd == pytest.approx(check_usd)
    assert suite.blame().spent_usd == pytest.approx(provider.billed_usd - check_usd)
    assert suite.blame().spent_usd == 0
    assert len(ek.list_runs()) == 1
    assert_stored_spend_equals_bill(provider)


def test_refused_accept_has_its_spend_and_keeps_it_when_resumed(provider):
    Path("prompt.md").write_text(HARMFUL_PROMPT)
    suite = ek.Suite.load(".")
    with pytest.raises(ek.BaselineError) as raised:
        suite.accept(id="refused", repetitions=1)
    assert raised.value.spent_usd == pytest.approx(provider.billed_usd)
    suite.accept(resume="refused", repetitions=1, reason="Intended.")
    assert_stored_spend_equals_bill(provider)


def test_accept_that_reuses_responses_stores_its_spend(provider):
    Path("prompt.md").write_text(HARMFUL_PROMPT)
    Path("app.py").write_text(
        "import anthropic\n"
        "def answer(input, prompt):\n"
        "    messages = [{'role': 'user', 'content': input}]\n"
        "    return anthropic.Anthropic().messages.create(\n"
        f"        model={MODEL!r}, max_tokens=20, system=prompt, messages=messages\n"
        "    ).content[0].text\n"
    )
    task = {"function": "app:answer", "system_file": "prompt.md"}
    Path("suite.yaml").write_text(
        json.dumps(json.loads(Path("suite.yaml").read_text()) | {"task": task})
    )
    suite = ek.Suite.load(".")
    check_usd = suite.check().to_dict()["spent_usd"]
    result = suite.accept(reason="Intended.")
    assert result.reused_response_count > 0
    assert result.to_dict()["spent_usd"] == pytest.approx(provider.billed_usd - check_usd)
    assert ek.list_runs().purpose.tolist() == ["check", "accept"]
    assert_stored_spend_equals_bill(provider)


def test_resumed_run_reports_only_the_new_spend(evalkit, provider):
    with pytest.raises(ek.RunStopped) as raised:
        ek.Suite.load(".").run(budget_usd=0.0006)
    assert raised.value.spent_usd == pytest.approx(provider.billed_usd)
    stderr = evalkit("run", ".", "--resume", raised.value.run_id).stderr
    assert f"spent {format_usd(provider.billed_usd - raised.value.spent_usd)}." in stderr
    assert_stored_spend_equals_bill(provider)


def test_interrupted_mutation_is_listed_but_is_not_the_latest_run(evalkit, provider):
    def interrupt(mutant):
        raise KeyboardInterrupt

    suite = ek.Suite.load(".")
    run = suite.run()
    with pytest.raises(KeyboardInterrupt):
        suite.mutate(on_mutant=interrupt)
    assert ek.list_runs().variant.tolist() == ["default", "mutate"]
    assert_stored_spend_equals_bill(provider)
    assert format_usd(ek.list_runs().spent_usd[1]) in evalkit("runs").stdout.splitlines()[-1]
    assert ek.load_report().run.id == run.id
    assert ek.explain_fall(ek.list_runs()) is None


def test_generate_has_its_spend(provider):
    provider.set_replies(
        {"cases": [{"input": "a new question", "expected": "yes", "category": ""}]}
    )
    candidates = ek.Suite.load(".").generate(1)
    assert candidates.attrs["spent_usd"] == pytest.approx(provider.billed_usd)
    assert ek.list_runs().variant.tolist() == ["generate"]
    assert_stored_spend_equals_bill(provider)


def test_pairwise_has_its_spend(provider):
    run = ek.Suite.load(".").run()
    run_usd = provider.billed_usd
    result = ek.pairwise(run, run, "Which is better?", model=MODEL)
    assert result.spent_usd == pytest.approx(provider.billed_usd - run_usd)
    assert result.spent_usd > 0
    assert_stored_spend_equals_bill(provider)


def test_unpriced_spend_is_not_reported_as_zero(evalkit):
    result = evalkit("mutate", ".", "--model", "openai:unknown", "--json")
    assert "spent an unknown amount" in result.stderr
    assert json.loads(result.stdout)["spent_usd"] is None
    assert ek.list_runs().spent_usd.isna().tolist() == [True]


def test_requests_without_a_reply_are_reported(evalkit, provider):
    provider.set_replies(MockError(0), "yes")
    assert "on requests that got no reply" in evalkit("run", ".").stderr
