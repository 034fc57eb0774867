"""Tests that run the generated workflows' shell steps in real git repositories."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from provider import FAKE_API_KEY

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the workflows run on Linux")

TOKEN = "ghp_CANARY"
SUITE = {
    "name": "s",
    "cases": [{"id": f"c{n}", "input": str(n), "expected": "yes"} for n in range(10)],
    "task": {"function": "shop.answers:answer"},
    "scorers": ["exact"],
}


def run_git(*arguments):
    identity_options = ("-c", "user.name=test", "-c", "user.email=test@example.test")
    result = subprocess.run(
        ["git", *identity_options, *arguments], capture_output=True, text=True, check=True
    )
    return result.stdout.strip()


def commit_all():
    run_git("add", "--all")
    run_git("commit", "--allow-empty", "--no-gpg-sign", "-m", "Change")
    return run_git("rev-parse", "HEAD")


def break_cases(broken_count):
    """Rewrite the app so that the first `broken_count` cases fail."""
    Path("shop/answers.py").write_text(
        f"def answer(input):\n    return 'no' if int(input) < {broken_count} else 'yes'\n"
    )


def load_workflow(kind):
    return yaml.safe_load(Path(f".github/workflows/evalkit-evals-{kind}.yml").read_text())


def expand_expressions(text, context):
    """Expand the `${{ }}` expressions in `text`. Names missing from `context` are empty.

    Only the subset of GitHub's expression syntax that the workflows use is supported.
    """

    def evaluate_match(match):
        expression = match[1].replace("&&", "and").replace("||", "or").replace("!c", "not c")
        expression = re.sub(
            r"\b[a-z]+(\.[\w-]+)+", lambda m: repr(context.get(m[0], "")), expression
        )
        return str(eval(expression, {"always": lambda: True, "cancelled": lambda: False}))

    return re.sub(r"\$\{\{(.*?)\}\}", evaluate_match, text)


@pytest.fixture
def run_step(evalkit, tmp_path, monkeypatch):
    """Create a repository and return a function that runs a workflow step by name.

    The suite in `evals/` tests the package `shop/`, which is outside the suite's directory.
    """
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "shop", raising=False)
    (tmp_path / "repository" / "shop").mkdir(parents=True)
    (tmp_path / "temp").mkdir()
    monkeypatch.chdir("repository")
    run_git("init", "--initial-branch", "main")
    evalkit("init", "evals")
    Path("evals/suite.yaml").write_text(json.dumps(SUITE))
    Path(".gitignore").write_text("__pycache__/\n")
    break_cases(0)

    def run_named_step(kind, name, context=()):
        jobs = load_workflow(kind)["jobs"].values()
        (selected_step,) = [
            step for job in jobs for step in job["steps"] if step.get("name") == name
        ]
        variables = load_workflow(kind)["env"] | selected_step.get("env", {})
        variables = {
            key: expand_expressions(text, dict(context)) for key, text in variables.items()
        }
        variables["RUNNER_TEMP"] = str(tmp_path / "temp")
        path_entries = [tmp_path / "bin", Path(sys.executable).parent, os.environ["PATH"]]
        variables["PATH"] = os.pathsep.join(map(str, path_entries))
        # Skip the report: it takes seconds to build and is tested separately.
        script = selected_step["run"].replace('--report "$RUNNER_TEMP/evalkit"', "")
        return subprocess.run(
            ["bash", "-ec", script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | variables,
        )

    return run_named_step


@pytest.fixture
def accept_and_commit(evalkit):
    def accept_baseline(*options):
        sys.modules.pop("shop.answers", None)
        assert evalkit("accept", "evals", *options).exit_code == 0
        return commit_all()

    return accept_baseline


def merge_into_main(branch):
    """Check out the merge of `branch` into main, as a pull request job does. Return its SHA."""
    run_git("checkout", "--detach", "main")
    run_git("merge", "--no-ff", "--no-gpg-sign", "-m", "Merge", branch)
    return run_git("rev-parse", "HEAD")


def test_a_pull_request_that_breaks_an_imported_package_is_blocked(
    run_step, accept_and_commit, github_server
):
    accept_and_commit()
    run_git("checkout", "-b", "change")
    break_cases(5)
    commit_all()
    merge_into_main("change")
    assert load_workflow("gate")[True] == {  # YAML reads `on` as true
        "pull_request": None,
        "merge_group": {"types": ["checks_requested"]},
    }
    result = run_step("gate", "Check", {"github.token": "ghs_CANARY"})
    assert result.returncode == 1, result.stdout
    assert "50.0%" in github_server.comments[0]["body"]


def test_rerun_keeps_its_base_commit_after_main_advances(run_step, accept_and_commit):
    accept_and_commit()
    run_git("checkout", "-b", "change")
    commit_all()
    merge_commit = merge_into_main("change")
    run_git("checkout", "main")
    added_case = {"id": "added-later", "input": "10", "expected": "yes"}
    Path("evals/suite.yaml").write_text(
        json.dumps(SUITE | {"cases": [*SUITE["cases"], added_case]})
    )
    run_git("update-ref", "refs/remotes/origin/main", accept_and_commit())
    run_git("checkout", merge_commit)
    result = run_step("gate", "Check")
    assert result.returncode == 0 and "added-later" not in result.stdout, result.stdout


def test_rebasing_merge_queue_reports_a_baseline_lowered_in_any_commit(
    run_step, accept_and_commit, github_server
):
    base_commit = accept_and_commit()
    run_git("checkout", "--detach")
    break_cases(5)
    accept_and_commit("--reason", "half will do")
    commit_all()
    github_server.event_path.write_text(json.dumps({"merge_group": {"base_sha": base_commit}}))
    result = run_step("gate", "Check", {"github.event.merge_group.base_sha": base_commit})
    assert result.returncode == 0, result.stdout
    assert "half will do" in github_server.summary_path.read_text() and not github_server.requests


def test_a_judge_on_openai_is_run_with_its_key(run_step, accept_and_commit, provider):
    judge = {"judge": {"rubric": "Is it kind?", "model": "openai:judge"}}
    Path("evals/suite.yaml").write_text(json.dumps(SUITE | {"scorers": ["exact", judge]}))
    provider.reply_handler = lambda body: {"explanation": "", "verdict": "pass"}
    accept_and_commit()
    next(Path("evals").glob("*.recording.jsonl")).unlink()  # so that the judge is called
    commit_all()
    provider.reply_handler = lambda body: {"explanation": "", "verdict": "fail"}
    provider.request_headers.clear()
    result = run_step("gate", "Check", {"secrets.OPENAI_API_KEY": FAKE_API_KEY})
    assert result.returncode == 1, result.stdout
    assert {headers["authorization"] for headers in provider.request_headers} == {
        f"Bearer {FAKE_API_KEY}"
    }
    assert "secrets.OPENAI_API_KEY" in str(load_workflow("nightly"))


class AuthenticatedGitHandler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        credentials = base64.b64decode(self.headers.get("authorization", "")[6:]).decode()
        self.server.passwords.add(credentials.partition(":")[2])
        if credentials.endswith(f":{TOKEN}"):
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="git"')
        return self.end_headers()


@pytest.fixture
def private_git_servers(run_step, tmp_path, monkeypatch):
    """Two git servers that require `TOKEN`, and a fake `python -m pip` that only clones."""
    commit_all()
    run_git("clone", "--bare", ".", tmp_path / "served" / "evalkit.git")
    run_git("-C", tmp_path / "served" / "evalkit.git", "update-server-info")
    (tmp_path / "bin").mkdir()
    fake_python = tmp_path / "bin" / "python"
    fake_python.write_text(
        "#!/bin/bash -e\n"
        "for url in $(grep -oP '^[^#]*git\\+\\K\\S+' \"${@: -1}\"); do\n"
        '  git ls-remote --get-url "$url"\n'
        '  [[ $url == ssh* ]] || git clone "$url" "$(mktemp -d -p "$RUNNER_TEMP")"\n'
        "done\n"
    )
    fake_python.chmod(0o755)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_TERMINAL_PROMPT", "0")
    run_git("config", "--global", "credential.helper", "store")
    handler = partial(AuthenticatedGitHandler, directory=tmp_path / "served")
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), handler) for _ in range(2)]
    for server in servers:
        server.passwords = set()
        server.url = f"git+http://127.0.0.1:{server.server_port}/evalkit.git"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def run_install_step(run_step, *lines, token=TOKEN):
    with Path("evals/requirements-evalkit.txt").open("a") as requirements:
        print(*lines, sep="\n", file=requirements)
    return run_step("gate", "Install evalkit", {"secrets.EVALKIT_GIT_TOKEN": token})


def test_private_url_installs_without_leaking_the_token_to_logs_or_files(
    run_step, private_git_servers, tmp_path
):
    result = run_install_step(run_step, f"evalkit-prompts[openai] @ {private_git_servers[0].url}")
    assert result.returncode == 0 and TOKEN in private_git_servers[0].passwords, result.stdout
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert TOKEN not in result.stdout and not [
        file for file in files if TOKEN.encode() in file.read_bytes()
    ]


def test_no_other_server_gets_the_token(run_step, private_git_servers):
    result = run_install_step(
        run_step,
        f"evalkit-prompts @ {private_git_servers[0].url}",
        f"other @ {private_git_servers[1].url}",
    )
    assert result.returncode == 2 and private_git_servers[1].passwords == {""}


def test_install_without_a_token_names_the_missing_secret(run_step, private_git_servers):
    result = run_install_step(run_step, f"evalkit-prompts @ {private_git_servers[0].url}", token="")
    assert result.returncode == 2 and "EVALKIT_GIT_TOKEN" in result.stdout


def test_install_with_a_token_rewrites_ssh_urls_to_https(run_step, private_git_servers):
    result = run_install_step(run_step, "evalkit-prompts @ git+ssh://git@git.test:2222/o/r")
    assert result.stdout.splitlines()[0] == "https://git.test/o/r"


@pytest.mark.parametrize(
    ("slack_step_outcome", "expect_alarm"), [("success", False), ("skipped", True), ("", True)]
)
def test_alarm_job_runs_unless_the_trend_was_posted(run_step, slack_step_outcome, expect_alarm):
    """A failed install skips the trend's step, and a job that times out may leave no outputs."""
    jobs = load_workflow("nightly")["jobs"]
    output = expand_expressions(
        jobs["nightly"]["outputs"]["slack"], {"steps.slack.outcome": slack_step_outcome}
    )
    assert jobs["alarm"]["if"].startswith("${{ always() ")
    assert expand_expressions(jobs["alarm"]["if"], {"needs.nightly.outputs.slack": output}) == str(
        expect_alarm
    )


def test_the_alarm_links_to_the_run_and_keeps_the_webhook_secret(
    run_step, slack_server, github_server
):
    if not (shutil.which("jq") and shutil.which("curl")):
        pytest.skip("jq and curl, which GitHub's runners have, are not installed")
    name = "Tell Slack that there is no result"
    webhook = os.environ["SLACK_WEBHOOK_URL"]
    assert run_step("nightly", name).returncode == 0 and not slack_server.requests
    result = run_step("nightly", name, {"secrets.SLACK_WEBHOOK_URL": f"{webhook}\n"})
    (text,) = [request.json["text"] for request in slack_server.requests]
    assert text.startswith("evalkit-evals-nightly gave no result") and text.endswith("/runs/5")
    assert result.returncode == 0 and "CANARY" not in result.stdout


def test_a_check_that_times_out_is_posted_as_failed(run_step, slack_server):
    context = {"secrets.SLACK_WEBHOOK_URL": os.environ["SLACK_WEBHOOK_URL"]}
    run_step("nightly", "Post the trend to Slack", context | {"steps.check.outcome": "failure"})
    assert "did not pass" in slack_server.requests[0].json["text"]
