"""`check` and `accept` resume a run only if the contents of the project's files are unchanged."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from gate.git_project import run_git

import evalkit as ek
from evalkit.storage import snapshots

PROMPT_FILE = Path("prompts/system.md")
CASES = [{"id": f"c{index}", "input": f"q{index}", "expected": "yes"} for index in range(4)]


def write_file(name, text="yes"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def read_prompt(input):
    return Path("prompts", "system" + ".md").read_text()


def commit_all():
    run_git("add", "-A")
    run_git("commit", "-m", "change")


def interrupt(operation, on_trial=lambda: None):
    """Start the run "first", and interrupt it after one trial."""

    def raise_interrupt(trial):
        on_trial()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        operation(id="first", concurrency=1, on_trial=raise_interrupt)


def replace_with_older_file():
    write_file("older.md", "no!")  # the same size
    os.utime("older.md", (0, 0))
    Path("older.md").replace(PROMPT_FILE)


def edit_preserving_timestamps():
    status = PROMPT_FILE.stat()
    PROMPT_FILE.write_text("no!")
    os.utime(PROMPT_FILE, ns=(status.st_atime_ns, status.st_mtime_ns))


def build_suite(task=read_prompt):
    gate = {"baseline": False, "min_pass_rate": 1}
    return ek.Suite(CASES, task, ek.exact(), dir="evals", gate=gate)


@pytest.fixture(params=["no git", "no commit", "untracked", "committed"])
def suite(request):
    write_file("evals/notes.md")
    if request.param != "no git":
        run_git("init")
    if request.param == "untracked":
        commit_all()
    write_file(PROMPT_FILE)
    if request.param == "committed":
        commit_all()
    return build_suite()


@pytest.mark.parametrize("command", ["check", "accept"])
@pytest.mark.parametrize(
    "change", [PROMPT_FILE.unlink, replace_with_older_file, edit_preserving_timestamps]
)
def test_changed_prompt_file_is_named_in_the_refusal(suite, command, change):
    interrupt(getattr(suite, command))
    change()
    with pytest.raises(ek.ConfigError, match=r"because prompts/system\.md changed"):
        getattr(suite, command)(resume="first")


def test_file_edited_or_added_during_the_first_part_is_detected(suite):
    interrupt(suite.check, lambda: (write_file(PROMPT_FILE, "no"), write_file("prompts/new.md")))
    with pytest.raises(ek.ConfigError, match=r"prompts/new\.md.*prompts/system\.md changed"):
        suite.check(resume="first")


def test_generated_files_and_timestamps_do_not_prevent_a_resume(suite, evalkit):
    interrupt(suite.check)
    generated_names = """evals/a.baseline.jsonl evals/a.recording.jsonl evals/a.labels.jsonl
        reports/a.html reports/a.report.json.gz reports/a.report.ipynb .gitattributes .env app.log
        logs/today.txt .pytest_cache/v prompts/__pycache__/a.pyc llm_cache/a.json"""
    for name in generated_names.split():
        write_file(name, "")
    assert evalkit("export", "first", "trials.csv").exit_code == 0
    PROMPT_FILE.touch()
    assert suite.check(resume="first").verdict == "pass"


def test_summary_file_of_a_check_does_not_prevent_a_resume(create_project):
    project = create_project(3).commit_baseline()
    project.check("--id", "first", "--junit", "results.xml")
    assert project.check("--resume", "first")["headline"] == "Passed"


def test_commits_count_only_by_their_contents():
    run_git("init")
    write_file(".gitignore", "outputs/\n")
    commit_all()
    write_file(PROMPT_FILE)
    suite = build_suite()
    interrupt(suite.check)
    write_file("outputs/trace.json")
    commit_all()
    assert suite.check(resume="first").verdict == "pass"
    write_file(PROMPT_FILE, "no")
    commit_all()
    with pytest.raises(ek.ConfigError, match=r"prompts/system\.md changed"):
        suite.check(resume="first")


@pytest.mark.parametrize("kind", ["link", "assume-unchanged", "ignored suite"])
def test_edit_that_git_status_does_not_show_is_detected(tmp_path_factory, kind):
    run_git("init")
    write_file(".gitignore", "ignored/\n")
    edited_path = Path("ignored/policy.md") if kind == "ignored suite" else PROMPT_FILE
    if kind == "link":
        Path("prompts").symlink_to(tmp_path_factory.mktemp("outside"))
        Path("prompts/cycle").symlink_to(".")
    write_file(PROMPT_FILE)
    write_file(edited_path)
    commit_all()
    if kind == "assume-unchanged":
        run_git("update-index", "--assume-unchanged", PROMPT_FILE)
    directory = "ignored" if kind == "ignored suite" else "."
    suite = ek.Suite(CASES, read_prompt, ek.exact(), dir=directory)
    interrupt(suite.accept)
    edited_path.write_text("no")
    with pytest.raises(ek.ConfigError, match=f"{edited_path.name} changed"):
        suite.accept(resume="first")


def test_run_resumes_after_an_edit_and_the_gate_then_refuses_it(suite):
    interrupt(suite.run)
    write_file(PROMPT_FILE, "no")
    assert suite.run(resume="first").complete
    write_file(PROMPT_FILE, "yes")
    with pytest.raises(ek.ConfigError, match="cannot be compared"):
        suite.check(resume="first")


def test_project_over_the_limit_is_checked_but_not_resumed(monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_FILE_COUNT", 0)
    write_file(PROMPT_FILE)
    assert build_suite().check(id="first").verdict == "pass"
    with pytest.raises(ek.ConfigError, match="cannot be compared"):
        build_suite().check(resume="first")


def test_run_in_a_store_without_snapshots_is_resumed_only_by_run():
    write_file(PROMPT_FILE)
    interrupt(build_suite().run)
    with closing(sqlite3.connect(".evalkit/store.sqlite")) as connection:
        connection.execute("DROP TABLE snapshots")
    with pytest.raises(ek.ConfigError, match="older release"):
        build_suite().check(resume="first")
    assert build_suite().run(resume="first").complete


@pytest.mark.parametrize("edited_name", ["system.md", "policy.md"])
def test_prompt_task_is_refused_only_for_its_own_files(provider, edited_name):
    def build_prompt_suite():
        return build_suite(ek.Prompt("claude-haiku-5-5", PROMPT_FILE))

    provider.set_replies("yes")
    write_file(PROMPT_FILE, '{% include "policy.md" %}')
    write_file("prompts/policy.md")
    interrupt(build_prompt_suite().check)
    write_file("README.md")
    assert build_prompt_suite().check(resume="first").verdict == "pass"
    write_file(f"prompts/{edited_name}", "Refuse.")
    with pytest.raises(ek.ConfigError, match=f"Changed files: .*{edited_name}"):
        build_prompt_suite().check(resume="first")
