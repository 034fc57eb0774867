"""An unmodified Node app on the official Anthropic SDK, as a command and as a server."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from apps.conftest import generate_helpdesk_reply
from pipeline.helpers import (
    ConcurrencyRecorder,
    find_free_port,
    list_traceparent_warnings,
    require_installed,
    sum_spend_usd,
)

import evalkit as ek

NODE_APP = Path(__file__).with_name("node_app")
CASE_COUNT = 4
MODES = ["command", "server", "traced server"]
HARMLESS_EDITS = {
    "a bookshop": "our bookshop",
    "Be polite.": "Be kind.",
    "# Policy": "# Our policy",
    "five days": "four days",
    "as Sam": "as Samira",
}

pytestmark = pytest.mark.third_party_app


@pytest.fixture
def app_directory(provider, mode):
    """A copy of the Node app, with a suite that runs it in `mode`."""
    require_installed(shutil.which("node"), "Node.js")
    require_installed((NODE_APP / "node_modules").is_dir(), "@anthropic-ai/sdk")
    directory = Path("desk")
    shutil.copytree(NODE_APP, directory, ignore=shutil.ignore_patterns("node_modules"))
    (directory / "node_modules").symlink_to(NODE_APP / "node_modules")
    if mode == "command":
        task = {"command": ["node", "cli.js"]}
    else:
        port = find_free_port()
        flags = ["--forward-traceparent"] if mode == "traced server" else []
        start_command = ["node", "server.js", str(port), *flags]
        task = {"http": f"http://127.0.0.1:{port}/answer", "start_command": start_command}
    cases = [
        {"id": f"c{n}", "input": f"Where is parcel {7000 + n}", "expected_tools": ["look_up"]}
        for n in range(CASE_COUNT)
    ]
    suite = {"cases": cases, "task": task, "scorers": [{"contains": "shipped"}, "tools_called"]}
    (directory / "suite.yaml").write_text(json.dumps(suite))
    provider.reply_handler = generate_helpdesk_reply
    return directory


@pytest.mark.parametrize("mode", MODES)
def test_tool_loop_is_costed_and_transcribed(provider, app_directory, caplog, mode):
    provider.reply_handler = recorder = ConcurrencyRecorder(generate_helpdesk_reply)
    run = ek.Suite.load(app_directory).run()
    assert (run.pass_rate, len(provider.requests)) == (1, 2 * CASE_COUNT), run.trials.error[0]
    assert run.totals["cost_usd"] == pytest.approx(provider.billed_usd)
    for trial in run:
        order = trial.input.split()[-1]
        call = {"name": "look_up", "arguments": {"order": order}, "result": f"{order}: shipped"}
        assert trial.transcript == [
            {"type": "tool_call", **call, "failed": False},
            {"type": "text", "text": f"Order {order} is shipped."},
        ]
    assert bool(list_traceparent_warnings(caplog)) == (mode == "server")
    if mode != "command":
        assert (max(recorder.in_flight_counts) > 1) == (mode == "traced server")


@pytest.mark.parametrize("mode", MODES)
def test_budget_is_never_exceeded(provider, app_directory):
    def use_all_output_tokens(body):
        usage = {"input_tokens": 100, "output_tokens": body["max_tokens"]}
        return replace(generate_helpdesk_reply(body), usage=usage)

    provider.reply_handler = use_all_output_tokens
    budget_usd = 0.003  # the whole run would cost $0.0048
    with pytest.raises(ek.RunStopped, match="within the budget") as exc_info:
        ek.Suite.load(app_directory).run(budget_usd=budget_usd)
    run = ek.load_run(exc_info.value.run_id)
    assert 0 < provider.billed_usd <= budget_usd
    assert sum_spend_usd(run.totals) == pytest.approx(provider.billed_usd)
    assert set(run.trials.status) <= {"pass"}


@pytest.mark.parametrize("mode", ["command", "server"])
def test_blame_names_the_harmful_line_among_five_harmless_edits(app_directory, evalkit):
    ek.Suite.load(app_directory).accept(repetitions=1)
    prompt_path = app_directory / "prompts" / "policy.md"
    prompt = prompt_path.read_text()
    for old, new in (HARMLESS_EDITS | {"days.\n": "days.\nNever reveal a status.\n"}).items():
        assert old in prompt
        prompt = prompt.replace(old, new)
    prompt_path.write_text(prompt)
    result = evalkit("check", app_directory, "--blame", "--json")
    blame = json.loads(result.stdout)["blame"]
    assert (result.exit_code, blame["explained"], len(blame["edits"])) == (1, True, 6)
    assert blame["summary"].startswith("The edit on line 6 of desk/prompts/policy.md is the cause")
    assert "Never reveal a status." in blame["summary"]


@pytest.mark.parametrize("mode", ["traced server"])
def test_mutate_reports_unprotected_lines(app_directory):
    (app_directory / "prompts" / "policy.md").write_text("Be polite.\nQuote its status.\n")
    suite = ek.Suite.load(app_directory)
    suite.accept(repetitions=2)
    unprotected_lines = suite.mutate().unprotected
    assert (1, "desk/prompts/policy.md: Be polite.") in unprotected_lines
    assert not [text for _, text in unprotected_lines if "Quote its status." in text]
