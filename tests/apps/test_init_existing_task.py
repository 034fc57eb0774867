"""`evalkit init` for an existing prompt file, function, command or HTTP endpoint."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import evalkit as ek

PROMPT_FLAGS = ("--prompt", "my prompts/echo: it.md", "--model", "claude-haiku-5-5")


@pytest.fixture(autouse=True)
def git_project(isolated):
    subprocess.run(["git", "init", "-q"], check=True)
    Path("my prompts").mkdir()
    Path(PROMPT_FLAGS[1]).write_text("Echo it.")
    Path("echoing.py").write_text("def echo(ticket):\n    return ticket\n")


@pytest.mark.parametrize("flags", [PROMPT_FLAGS, ("--function", "echoing:echo")])
def test_init_add_and_accept_produce_passing_check(evalkit, provider, flags):
    assert "evalkit add evals" in evalkit("init", "evals", *flags).output
    file_names = {path.name for path in Path("evals").glob("[!.]*")}
    assert file_names == {"suite.yaml", "cases.jsonl", "requirements-evalkit.txt"}
    assert len(list(Path(".github/workflows").iterdir())) == 2
    for command in ("run", "check", "accept", "lint"):
        result = evalkit(command, "evals")
        assert (result.exit_code, "evalkit add" in " ".join(result.output.split())) == (2, True)
    assert evalkit("add", "evals", "--input", "hi", "--expected", "hi").exit_code == 0
    assert [evalkit(command, "evals").exit_code for command in ("accept", "check")] == [0, 0]
    assert {body["system"] for body in provider.requests} == (
        {"Echo it."} if flags == PROMPT_FLAGS else set()
    )


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (PROMPT_FLAGS[:2], "needs --model"),
        (("--prompt", "absent.md", *PROMPT_FLAGS[2:]), "does not exist"),
        (("--model", "nobody:model"), "names no provider"),
        (("--function", "echoing"), "MODULE:NAME"),
        (("--function", "absent:echo"), "no module absent"),
        (("--command", ""), "is empty"),
        (("--command", "git 'log"), "No closing quotation"),
        (("--command", "git pull && git log"), "without a shell"),
        (("--command", "bin/absent serve"), "was not found"),
        (("--command", "git log", "--function", "echoing:echo"), "only one of"),
        (("--start-command", "git log"), "needs --http"),
        (("--http", "localhost:3000"), "must start with http"),
        (("--http", "http://app:" + "CANARY9x" + "@127.0.0.1/"), "contains a credential"),
    ],
)
def test_invalid_flags_are_rejected_and_no_files_are_written(evalkit, flags, expected_message):
    result = evalkit("init", "evals", *flags)
    assert (result.exit_code, expected_message in result.output) == (2, True), result.output
    assert not Path("evals").exists()


def read_task_section():
    return yaml.safe_load(Path("evals/suite.yaml").read_text())["task"]


def test_command_runs_from_the_directory_where_init_ran(evalkit, monkeypatch):
    Path("my bot.py").write_text("import json, sys; print(json.load(sys.stdin)['input'])")
    argv = [sys.executable, "my bot.py"]
    assert evalkit("init", "evals", "--command", shlex.join(argv)).exit_code == 0
    assert read_task_section() == {"command": argv, "cwd": ".."}
    monkeypatch.chdir("evals")
    assert evalkit("add", ".", "--input", "hi", "--expected", "hi").exit_code == 0
    assert ek.Suite.load(".").run().pass_rate == 1


def test_start_command_runs_from_the_directory_where_init_ran(evalkit):
    Path("bin").mkdir()
    Path("bin/rails").touch(0o755)
    url = "http://127.0.0.1:3000/answer"
    evalkit("init", "evals", "--http", url, "--start-command", "bin/rails server")
    assert "start_command: [bin/rails, server]" in Path("evals/suite.yaml").read_text()
    assert evalkit("add", "evals", "--input", "hi", "--expected", "hi").exit_code == 0
    task = ek.Suite.load("evals").task
    assert (task.url, task.start_command) == (url, ["bin/rails", "server"])
    assert task.cwd == Path.cwd()


@pytest.mark.parametrize("flags", [("--command", "git log"), ("--http", "http://127.0.0.1:3000")])
def test_workflows_mark_where_to_install_the_app(evalkit, flags):
    assert "INSTALL YOUR APP'S" in evalkit("init", "evals", *flags).stdout
    assert ("cwd" in read_task_section()) == ("--command" in flags)
    workflows = [path.read_text() for path in Path(".github/workflows").iterdir()]
    assert len(workflows) == 2
    for workflow in workflows:
        assert yaml.safe_load(workflow)["jobs"]
        assert workflow.index("# INSTALL YOUR APP'S") < workflow.index("- name: Check")
        assert ("start the app's server" in workflow) == ("--http" in flags)


def test_cwd_defaults_to_the_suite_directory_and_is_validated():
    path = Path("my prompts/suite.yaml")
    template = "cases: [{{input: a, expected: a}}]\nscorers: [exact]\ntask: {{{}}}"
    path.write_text(template.format("command: [git]"))
    assert ek.Suite.load(path).task.cwd == path.parent.resolve()
    for task, message in [
        ("command: [git], cwd: absent", "line 3: `cwd` is .*absent, which is not a directory"),
        ("command: [git], start_command: [git]", "`start_command` does not apply"),
        ("model: claude-haiku-5-5, cwd: ..", "`cwd` does not apply"),
    ]:
        path.write_text(template.format(task))
        with pytest.raises(ek.ConfigError, match=message):
            ek.Suite.load(path)
