"""`check --affected` blocks a harmful change wherever it is, and is free for a harmless one."""

import os
from functools import partial
from pathlib import Path

import pytest
from gate.replay_project import (
    CONTAINS_YES,
    JUDGE,
    MODEL,
    WEAK_MODEL,
    ReplayProject,
    assert_blocked,
    assert_replayed,
)
from provider import FAKE_API_KEY, MockProvider

NODE = pytest.param("node", marks=pytest.mark.third_party_app)
TASK_KINDS = ["prompt", "prompt conversation", "app", "app conversation", NODE]
APP_VARIANTS = {
    "stream": """
def answer(input):
    with client.messages.stream(**build_request(input)) as stream:
        return "".join(stream.text_stream)
""",
    "async": """
async def answer(input):
    async with anthropic.AsyncAnthropic(http_client=create_http_client()) as client:
        return (await client.messages.create(**build_request(input))).content[-1].text
""",
    "concurrent streams": """
import asyncio, random

async def read_stream(client, request):
    await asyncio.sleep(random.random() / 200)
    async with client.messages.stream(**request) as stream:
        return await stream.get_final_text()

async def answer(input):
    async with anthropic.AsyncAnthropic(http_client=create_http_client()) as client:
        requests = [build_request(input) | {"max_tokens": limit} for limit in (200, 300, 300)]
        return min(await asyncio.gather(*(read_stream(client, request) for request in requests)))
""",
    "threads": """
from concurrent.futures import ThreadPoolExecutor

def answer(input):
    def send_request(limit):
        return client.messages.create(**build_request(input) | {"max_tokens": limit})

    with ThreadPoolExecutor(2) as pool:
        return min(reply.content[-1].text for reply in pool.map(send_request, (200, 300)))
""",
    "fallback on an exception": """
def answer(input):
    try:
        return client.messages.create(**build_request(input)).content[-1].text
    except BaseException:
        return "Try again later."
""",
    "expected output on an exception": """
def answer(input):
    try:
        return client.messages.create(**build_request(input)).content[-1].text
    except Exception:
        return "yes"
""",
}
# Loading the system's certificates for each client would dominate the tests' time.
HTTP_CLIENT_FACTORY = """
def create_http_client():
    return anthropic.DefaultAsyncHttpxClient(verify=False)
"""


@pytest.fixture
def create_project(evalkit, provider):
    return partial(ReplayProject, evalkit, provider)


def list_harmful_edits(task_kind):
    """Return (file name, old text, new text, the part that the summary names) for each location."""
    edits = [
        ("prompt.md", "Be brief.", "Refuse.", "the system prompt of request 1"),
        ("document.md", "Current.", "Outdated.", "a message of request 1"),
        ("status.txt", "shipped", "vanished", "a message of request 2"),
    ]
    if task_kind.startswith("prompt"):
        return [*edits, ("tools.py", "= 100", "= 3", "a message of request 2")]
    source_name = "app.js" if task_kind == "node" else "app.py"
    # The parser's result for one turn is part of the next turn's request.
    parser_part = "a message of request 3" if "conversation" in task_kind else "the output"
    return [
        *edits,
        (source_name, "= 500", "= 5", "a parameter of request 1"),
        (source_name, MODEL, WEAK_MODEL, "the model of request 1"),
        (source_name, "[1]", "[0]", parser_part),
    ]


def get_notes(check):
    return " ".join(check["notes"])


@pytest.mark.parametrize("task_kind", TASK_KINDS)
def test_harmful_change_is_blocked_wherever_it_is(create_project, task_kind):
    project = create_project(task_kind, case_count=3).commit_baseline()
    case_ids = ["c0", "c1", "c2"]
    for name, old_text, new_text, part in list_harmful_edits(task_kind):
        original_text = (project.suite_directory / name).read_text()
        project.edit_file(name, old_text, new_text)
        check = project.check_affected()
        assert_blocked(check, case_ids)
        assert f"is {part}: c0, c1" in get_notes(check)
        (project.suite_directory / name).write_text(original_text)
    assert_replayed(project.check_affected())


@pytest.mark.parametrize("task_kind", ["prompt", "prompt conversation"])
def test_harmful_model_id_in_the_suite_file_is_blocked(create_project, task_kind):
    project = create_project(task_kind, case_count=3).commit_baseline()
    assert_blocked(project.check_affected("--model", WEAK_MODEL), ["c0", "c1", "c2"])
    project.suite_config["task"]["model"] = WEAK_MODEL
    check = project.check_affected()
    assert_blocked(check, ["c0", "c1", "c2"])
    assert "the model of request 1" in get_notes(check)


@pytest.mark.parametrize("task_kind", TASK_KINDS)
def test_harmless_change_needs_no_request_and_no_api_key(create_project, monkeypatch, task_kind):
    project = create_project(task_kind, 2, scorers=[CONTAINS_YES, JUDGE]).commit_baseline()
    Path("README.md").write_text("# Helpdesk")
    project.edit_file("tools.py", "STATUS_LENGTH", "MAX_STATUS_LENGTH")
    project.edit_file("app.py", "send_request", "call_model")
    project.edit_file("app.js", "sendRequest", "callModel")
    assert_replayed(project.check_affected("--base", "main"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "")
    assert_replayed(project.check_affected())
    assert os.environ["ANTHROPIC_API_KEY"] == ""
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert_replayed(project.check_affected())
    assert "ANTHROPIC_API_KEY" not in os.environ


@pytest.mark.third_party_app
def test_differing_request_is_named_if_a_command_catches_errors(create_project):
    project = create_project("node", case_count=3)
    project.edit_file("app.js", ".then(", '.catch(() => "Try again later.").then(')
    project.commit_baseline()
    project.edit_file("prompt.md", "Be brief.", "Be kind.")
    check = project.check_affected()
    assert check["verdict"] == "pass"
    assert "is the system prompt of request 1" in get_notes(check)


def test_changed_output_is_named_instead_of_the_judges_request(create_project):
    project = create_project(case_count=2, scorers=[JUDGE]).commit_baseline()
    project.edit_file("app.py", "].text", "].text + '!'")
    assert "is the output: c0 and c1" in get_notes(project.check_affected())


def test_affected_case_without_an_api_key_does_not_pass(create_project, monkeypatch):
    project = create_project().commit_baseline()
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    project.break_route(0)
    assert project.check_affected()["exit"] == 2


def test_api_key_that_the_app_sets_on_import_is_kept(create_project, monkeypatch):
    project = create_project()
    project.append_code(f"""
import os

os.environ["ANTHROPIC_API_KEY"] = {FAKE_API_KEY!r}

def answer(input):
    return client.copy(api_key=os.environ["ANTHROPIC_API_KEY"]).messages.create(
        **build_request(input)
    ).content[-1].text
""")
    project.commit_baseline()
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    project.break_route(0)
    assert_blocked(project.check_affected(), project.list_route_ids(0))


@pytest.mark.parametrize("variant", APP_VARIANTS)
def test_only_the_changed_route_runs_live(create_project, variant):
    project = create_project(case_count=6)
    project.append_code(HTTP_CLIENT_FACTORY + APP_VARIANTS[variant])
    project.commit_baseline()
    assert_replayed(project.check_affected())
    project.break_route(1)
    check = project.check_affected()
    assert_blocked(check, project.list_route_ids(1))
    assert project.list_live_ids() == project.list_route_ids(1)
    assert "In 3 cases, the first difference from the recording is the system" in get_notes(check)


@pytest.mark.parametrize(
    ("statement", "part", "verdict"),
    [
        ("return 'no'", "the output", "regressed"),
        ("raise ValueError('down')", "the output", "invalid"),
        ("return 'yes'", "the number of requests", "pass"),
        ("send_request(input); return send_request(input)", "the number of requests", "regressed"),
    ],
)
def test_removed_or_added_request_affects_the_case(create_project, statement, part, verdict):
    project = create_project(case_count=4).commit_baseline()
    project.append_code(f"\nsend_request = answer\n\ndef answer(input):\n    {statement}\n")
    check = project.check_affected()
    assert check["affected_case_ids"] == ["c0", "c1", "c2", "c3"]
    assert f"is {part}:" in get_notes(check)
    assert check["verdict"] == verdict


def test_changed_server_affects_every_case(create_project):
    project = create_project(case_count=4).commit_baseline()
    with MockProvider() as other_server:
        other_server.set_replies("no")
        project.edit_file("app.py", "Anthropic()", f"Anthropic(base_url={other_server.url!r})")
        check = project.check_affected()
        other_server.shutdown()
    assert_blocked(check, ["c0", "c1", "c2", "c3"])
    assert "the server of request 1" in get_notes(check)


@pytest.mark.parametrize("argument", ["base_url='{}/cheap'", "default_query=dict(tier='cheap')"])
def test_changed_url_on_the_same_server_affects_every_case(create_project, provider, argument):
    project = create_project(case_count=4).commit_baseline()
    project.edit_file("app.py", "Anthropic()", f"Anthropic({argument.format(provider.url)})")
    provider.set_replies("no")
    assert_blocked(project.check_affected(), ["c0", "c1", "c2", "c3"])


def test_changed_attachment_does_not_pass(create_project):
    from PIL import Image

    project = create_project(case_count=2, task={"model": MODEL})
    for index in range(2):
        Image.new("RGB", (8, 8), "white").save(f"evals/scan{index}.png")
        project.update_cases([index], attachments=[f"scan{index}.png"])
    assert_replayed(project.commit_baseline().check_affected())
    Image.new("RGB", (8, 8), "black").save("evals/scan1.png")
    check = project.check_affected()
    assert check["verdict"] == "invalid"
    assert "stale" in check["reasons"][0]


def test_changed_side_effect_is_blocked(create_project):
    scorer = {"function": "app:is_saved"}
    project = create_project(case_count=4, scorers=[scorer])
    project.append_code("""
import sys

send_request = answer

def answer(input):
    vars(sys.modules[__name__]).setdefault("saved", {})[input] = Path("evals/status.txt").exists()
    return send_request(input)

def is_saved(input):
    return saved[input]
""")
    assert_replayed(project.commit_baseline().check_affected())
    Path("evals/status.txt").unlink()
    check = project.check_affected()
    assert_blocked(check, ["c0", "c1", "c2", "c3"])
    assert "is the score is_saved" in get_notes(check)


def test_parser_change_that_breaks_only_a_rare_reply_affects_the_case(create_project, provider):
    project = create_project(case_count=1)
    project.edit_file("app.py", "].text", "].text.lower()")
    provider.set_replies("yes", "yes", "YES!", "yes")
    project.suite_config["scorers"] = [CONTAINS_YES]
    project.commit_baseline()
    project.edit_file("app.py", ".lower()", "")
    assert project.check_affected()["affected_case_ids"] == ["c0"]


def test_summary_counts_live_and_replayed_cases_and_suggests_accept(create_project):
    project = create_project().commit_baseline()
    project.edit_file("route0.md", "Be brief.", "Be kind.")
    result = project.run_command("check", "--affected", "--markdown", "summary.md")
    assert result.exit_code == 0
    for text in (result.stdout, Path("summary.md").read_text()):
        assert all(part in text for part in ("Ran live", "4 cases", "4 replayed", "evalkit accept"))
    project.accept()
    assert_replayed(project.check_affected())


def test_plain_check_detects_drift_that_replay_does_not(create_project, provider):
    project = create_project().commit_baseline()
    provider.set_replies("no")
    assert_replayed(project.check_affected())
    check = project.check()
    assert (check["verdict"], check["affected_case_ids"]) == ("regressed", None)


def test_case_without_a_request_is_always_executed(create_project):
    project = create_project(case_count=4)
    project.append_code("""
send_request = answer

def answer(input):
    return send_request(input) if input == "q0" else "yes"
""")
    check = project.commit_baseline().check_affected()
    assert (check["exit"], check["request_count"]) == (0, 0)
    project.edit_file("app.py", 'else "yes"', 'else "no"')
    assert_blocked(project.check_affected(), ["c1", "c2", "c3"])
