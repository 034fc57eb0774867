"""The contents of a recording, and `check --affected` when the file is missing or damaged."""

import itertools
import json
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from gate.git_project import run_git
from gate.replay_project import (
    CONTAINS_YES,
    JUDGE,
    MODEL,
    ReplayProject,
    assert_blocked,
    assert_replayed,
    generate_reply,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from provider import FAKE_API_KEY, MockReply, get_user_text

STREAMING_APP = """
def answer(input):
    with client.messages.stream(**build_request(input)) as stream:
        return "".join(stream.text_stream)
"""


@pytest.fixture
def create_project(evalkit, provider):
    return partial(ReplayProject, evalkit, provider)


def vary_replies(provider, texts):
    """Give each reply a new id, and cycle each case's replies through `texts`."""
    counter, cycles = itertools.count(), {}

    def build_reply(body):
        text = next(cycles.setdefault(get_user_text(body), itertools.cycle(texts)))
        return MockReply(text, body_overrides={"id": f"msg_{next(counter)}"})

    provider.reply_handler = build_reply


def normalize_lines(content):
    """Yield each line that is valid JSON, without insignificant whitespace."""
    for line in content.splitlines():
        with suppress(ValueError):
            yield json.dumps(json.loads(line))


def test_cases_are_sorted_and_trials_deduplicated(create_project, provider):
    project = create_project(case_count=4, scorers=[CONTAINS_YES])
    project.cases.reverse()
    vary_replies(provider, ["yes", "yes!"])
    project.accept("--repetitions", 6)
    lines = project.read_recording_lines()
    assert list(lines) == ["c0", "c1", "c2", "c3"]
    for line in lines.values():
        trials = json.loads(line)["trials"]
        assert sorted(trial["output"] for trial in trials) == ["yes", "yes!"]
        assert [len(trial["repetitions"]) for trial in trials] == [3, 3]


def test_unchanged_cases_keep_their_bytes(create_project, provider):
    project = create_project(scorers=[CONTAINS_YES])
    vary_replies(provider, ["yes", "yes!", "Oh yes", "yes."])
    project.accept()
    content, lines = project.recording_path.read_bytes(), project.read_recording_lines()
    for flags in ([], ["--all"]):
        project.accept(*flags)
        assert project.recording_path.read_bytes() == content
    project.edit_file("route0.md", "Be brief.", "Be kind.")
    project.cases[-1] = project.build_case(9, 2)
    project.accept()
    new_lines = project.read_recording_lines()
    assert list(new_lines) == [case["id"] for case in project.cases]
    assert [key for key, line in new_lines.items() if line == lines.get(key)] == ["c1", "c3", "c5"]
    assert_replayed(project.check_affected())


@pytest.mark.parametrize("source", ["", STREAMING_APP], ids=["plain", "stream"])
def test_recording_has_no_header_and_no_request_text(create_project, provider, source):
    project = create_project(case_count=2, scorers=["exact", JUDGE])
    project.append_code(source)
    project.edit_file("app.py", "Anthropic()", "Anthropic(default_headers={'x-route': 'tenant-7'})")

    def build_reply(body):
        reply = generate_reply(body)
        text = reply if isinstance(reply, str) else json.dumps(reply)
        return MockReply(text, headers={"set-cookie": "session-cookie", "request-id": "req_77"})

    provider.reply_handler = build_reply
    assert_replayed(project.commit_baseline().check_affected())
    text = project.recording_path.read_text()
    request_texts = ["billing", "helpful", "q1", "tenant-7", FAKE_API_KEY, provider.url]
    assert [part for part in [*request_texts, "session-cookie", "req_77"] if part in text] == []


@pytest.mark.parametrize("source", ["", STREAMING_APP], ids=["plain", "stream"])
def test_case_with_a_secret_in_its_response_is_not_recorded(create_project, provider, source):
    project = create_project(case_count=2, scorers=[CONTAINS_YES])
    project.append_code(source)
    provider.reply_handler = lambda body: (
        f"yes {FAKE_API_KEY}" if get_user_text(body) == "q1" else "yes"
    )
    assert "The recording lacks 1 case" in " ".join(project.accept().split())
    assert "CANARY" not in project.recording_path.read_text()
    check = project.check_affected()
    assert (check["verdict"], project.list_live_ids()) == ("pass", ["c1"])


def test_secret_in_an_output_is_redacted(create_project):
    project = create_project(case_count=2, scorers=[CONTAINS_YES])
    project.edit_file("app.py", "].text", "].text + ' ' + client.api_key")
    assert_replayed(project.commit_baseline().check_affected())
    assert "CANARY" not in project.recording_path.read_text()


@pytest.mark.parametrize("task", [{"model": MODEL}, {"function": "app:answer"}])
def test_line_separators_in_a_response_are_replayed(create_project, provider, task):
    project = create_project(case_count=2, scorers=[CONTAINS_YES], task=task)
    provider.set_replies("yes \r\n\u2028\x85\x00é😀")
    assert_replayed(project.commit_baseline().check_affected())


def test_response_with_a_lone_surrogate_runs_live(create_project, provider):
    project = create_project(case_count=2, scorers=[CONTAINS_YES])
    provider.set_replies("yes \ud83d")
    check = project.commit_baseline().check_affected()
    assert (check["verdict"], check["request_count"]) == ("pass", 2)


def test_record_false_removes_and_ignores_the_recording(create_project, provider):
    project = create_project(case_count=2).commit_baseline()
    project.suite_config["record"] = False
    check = project.check_affected()
    assert (check["affected_case_ids"], check["request_count"]) == (["c0", "c1"], 2)
    assert "`record: false`" in " ".join(check["notes"])
    project.accept()
    assert not project.recording_path.exists()


def test_recording_is_marked_as_generated_once(create_project):
    project = create_project(case_count=2)
    attributes_path = project.suite_directory / ".gitattributes"
    attributes_path.write_text("*.png binary")
    project.accept()
    project.accept("--all")
    assert attributes_path.read_text() == "*.png binary\n*.recording.jsonl linguist-generated\n"
    assert run_git("check-attr", "linguist-generated", project.recording_path).endswith("set\n")


def test_case_glob_excludes_the_recording(create_project):
    project = create_project(case_count=2, cases="*.jsonl").commit_baseline()
    check = project.check_affected()
    assert_replayed(check)
    assert check["cases"] == 2


def test_suite_over_the_size_limit_is_not_recorded(create_project, provider, monkeypatch):
    project = create_project(case_count=2, scorers=[CONTAINS_YES])
    monkeypatch.setattr("evalkit.gate.recording.MAX_SIZE_MB", 0.01)
    provider.set_replies("yes " * 2000)
    assert "is not recorded" in " ".join(project.accept().split())
    assert project.recording_path.stat().st_size < 200
    check = project.check_affected()
    assert (check["verdict"], check["request_count"]) == ("pass", 2)
    assert "the recording would exceed" in " ".join(check["notes"])


@pytest.mark.parametrize(
    "content", [None, b"", b"\xff\x00", b"[]\n{}\n", b"[" * 10**5], ids=range(5)
)
def test_unusable_recording_runs_every_case_live(create_project, provider, content):
    project = create_project(case_count=4).commit_baseline()
    project.recording_path.write_bytes(content or b"")
    if content is None:
        project.recording_path.unlink()
    provider.set_replies("no")
    check = project.check_affected()
    assert_blocked(check, ["c0", "c1", "c2", "c3"])
    assert "No valid recording" in " ".join(check["notes"])
    provider.set_replies("yes")
    assert project.check_affected()["verdict"] == "pass"
    project.accept()
    assert_replayed(project.check_affected())


def test_any_edit_to_a_line_makes_its_case_live(create_project):
    project = create_project(case_count=3, task={"model": MODEL}).commit_baseline()
    content = project.recording_path.read_bytes()
    header_line, *case_lines = normalize_lines(content)

    @settings(max_examples=40)
    @given(st.randoms(use_true_random=False), st.integers(0, 2), st.binary(max_size=2))
    def check_edit(rng, deleted_count, inserted_bytes):
        index = rng.randrange(len(content))
        edited_content = content[:index] + inserted_bytes + content[index + deleted_count :]
        project.recording_path.write_bytes(edited_content)
        lines = list(normalize_lines(edited_content))
        damaged_ids = [
            json.loads(line)["id"] for line in case_lines if not {header_line, line} <= set(lines)
        ]
        check = project.check_affected()
        assert check["verdict"] == "pass"
        assert check["affected_case_ids"] == project.list_live_ids() == damaged_ids

    check_edit()


def test_edited_response_and_output_are_not_trusted(create_project):
    project = create_project(case_count=4).commit_baseline()
    project.edit_file("app.py", "].text", "].text.replace('yes', 'no')")
    project.edit_file(project.recording_path.name, "yes", "no")
    assert_blocked(project.check_affected(), ["c0", "c1", "c2", "c3"])


def test_crlf_line_endings_are_replayed(create_project):
    project = create_project(case_count=2).commit_baseline()
    project.recording_path.write_bytes(project.recording_path.read_bytes().replace(b"\n", b"\r\n"))
    assert_replayed(project.check_affected())


def test_conflicted_recording_does_not_hide_a_harmful_merge(create_project, provider):
    project = create_project().commit_baseline()
    original_prompt = Path("evals/route0.md").read_text()
    versions = []
    for sentence in ("Be kind.", "Be exact."):
        Path("evals/route0.md").write_text(original_prompt + sentence)
        project.accept()
        versions.append(project.recording_path.read_text())
    project.recording_path.write_text(
        "<<<<<<< HEAD\n{}=======\n{}>>>>>>> other\n".format(*versions)
    )
    Path("evals/route0.md").write_text(original_prompt + "Be kind. Be exact.")
    provider.reply_handler = lambda body: "no" if "kind. Be exact" in body["system"] else "yes"
    assert_blocked(project.check_affected(), project.list_route_ids(0))
    assert set(project.list_live_ids()) == set(project.list_route_ids(0))


@pytest.mark.parametrize("task", [{"function": "app:answer"}, {"model": MODEL}])
def test_recording_of_a_worse_baseline_does_not_pass(create_project, task):
    prompt_options = {"system_file": "route0.md"} if "model" in task else {}
    project = create_project(task=task | prompt_options).commit_baseline()
    project.break_route(0)
    project.accept("--reason", "A trade.")
    run_git("checkout", project.baseline_path)
    check = project.check_affected()
    assert check["verdict"] == "regressed"
    assert set(project.list_route_ids(0)) <= set(check["broken_cases"])


def test_recording_of_a_better_baseline_is_not_used(create_project):
    project = create_project().commit_baseline()
    project.break_route(0)
    project.accept("--reason", "A trade.")
    run_git("checkout", project.recording_path, "evals/route0.md")
    check = project.check_affected()
    assert check["verdict"] == "outdated"
    assert set(project.list_route_ids(0)) <= set(project.list_live_ids())


def test_recording_is_valid_in_another_clone(create_project, monkeypatch, tmp_path):
    project = create_project("prompt", 2, scorers=[CONTAINS_YES, JUDGE]).commit_baseline()
    run_git("clone", ".", "clone")
    shutil.rmtree(tmp_path / ".evalkit")
    monkeypatch.chdir("clone")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", project.provider.url.replace("127.0.0.1", "localhost"))
    assert_replayed(project.check_affected())
