"""Tests for `evalkit init`, its workflows, and the documented gate for pytest."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import evalkit as ek


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


def load_workflow(path):
    return yaml.safe_load(Path(path).read_text(encoding="utf-8"))


def test_init_copies_the_example_and_rewrites_its_paths(evalkit, repository):
    result = evalkit("init", "x")
    assert result.exit_code == 0 and "evalkit check x" in result.stdout
    for name in ("suite.yaml", "claude.yaml", "support-triage.baseline.jsonl", "prompt-edited.md"):
        assert (
            Path("x", name).read_bytes()
            == (repository / "datasets/support-triage" / name).read_bytes()
        )
    assert len(ek.Suite.load("x").cases) == 175
    assert len(ek.Suite.load("x/datasets/support-replies").cases) == 80
    assert Path("x/.gitattributes").read_text() == "*.labels.jsonl merge=union\n"
    assert load_workflow("x/.github/workflows/evalkit-gate.yml")["env"]["SUITE"] == "."
    for notebook in (repository / "notebooks").glob("*.ipynb"):
        text = Path("x/notebooks", notebook.name).read_text(encoding="utf-8")
        assert json.loads(text)["cells"] and "datasets/support-triage" not in text


def test_workflows_are_written_at_the_git_root_under_unused_names(evalkit):
    Path(".git").mkdir()
    workflows_directory = Path(".github/workflows")
    workflows_directory.mkdir(parents=True)
    (workflows_directory / "evalkit-a-b-nightly.yml").write_text("mine")
    evalkit("init", "a/b")
    gate = load_workflow(workflows_directory / "evalkit-a-b-2-gate.yml")
    assert (workflows_directory / "evalkit-a-b-nightly.yml").read_text() == "mine"
    assert gate["env"]["SUITE"] == "./a/b" and gate["jobs"]["gate"]["name"] == "evalkit-a-b-2-gate"
    assert load_workflow(workflows_directory / "evalkit-a-b-2-nightly.yml")["permissions"] == {
        "contents": "read"
    }
    assert not Path("a/b/.github").exists()


@pytest.mark.parametrize("existing_path", ["prompt.md", "datasets", ".github"])
def test_init_writes_nothing_on_a_path_conflict(evalkit, existing_path):
    Path(existing_path).write_text("mine")
    original_snapshot = snapshot_directory(".")
    result = evalkit("init")
    assert result.exit_code == 2 and existing_path in result.stderr
    assert snapshot_directory(".") == original_snapshot


def test_init_preserves_existing_readme_and_gitattributes(evalkit):
    for name in ("README.md", ".gitattributes"):
        Path(name).write_text("mine")
    assert "merge=union" in evalkit("init").stdout
    assert Path("README.md").read_text() == Path(".gitattributes").read_text() == "mine"
    assert Path("suite.yaml").exists()


@pytest.mark.parametrize(
    ("url", "expected_url"),
    [
        ("https://me:CANARY@git.test/o/r.git?k=CANARY", "https://git.test/o/r.git"),
        ("https://CANARY@git.test:8443/o/r", "https://git.test:8443/o/r"),
        ("ssh://git@git.test/o/r", "ssh://git@git.test/o/r"),
        ("file:///home/me/evalkit", None),
    ],
)
def test_requirements_pin_the_installed_commit_without_credentials(
    evalkit, tmp_path, monkeypatch, url, expected_url
):
    dist_info = tmp_path / "site" / "evalkit_prompts-0.1.0.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text("Name: evalkit-prompts\n")
    origin = {"url": url, "vcs_info": {"vcs": "git", "commit_id": "abc123"}}
    (dist_info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(dist_info.parent)
    result = evalkit("init", "x")
    lines = re.findall(r"(?m)^[^#\n].*", Path("x/requirements-evalkit.txt").read_text())
    assert lines == (
        [f"evalkit-prompts[openai] @ git+{expected_url}@abc123"] if expected_url else []
    )
    assert ("Before you push" in result.stdout) == (not expected_url)


def test_the_workflows_pass_actionlint(evalkit):
    if not shutil.which("actionlint"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("actionlint is not installed")
    Path(".git").mkdir()
    for directory in (".", "evals", 'it\'s [é] $HOME: #1/"x"+'):
        assert evalkit("init", directory).exit_code == 0
    files = list(Path(".github/workflows").iterdir())
    lint_result = subprocess.run(["actionlint", *files], capture_output=True, text=True)
    assert (len(files), lint_result.returncode, lint_result.stdout) == (6, 0, "")
    for file in files:
        steps = [step for job in load_workflow(file)["jobs"].values() for step in job["steps"]]
        assert not any("${{" in step.get("run", "") for step in steps)


def test_documented_pytest_gate_fails_on_a_regression(repository):
    page = (repository / "docs/ci.md").read_text(encoding="utf-8")
    Path("test_gate.py").write_text(re.search(r"```python\n(.*?def test_.*?)```", page, re.S)[1])
    directory = Path("datasets/support-triage")
    directory.mkdir(parents=True)
    (directory / "suite.yaml").write_text(
        "{cases: cases.csv, task: {column: out}, scorers: [exact]}"
    )
    (directory / "cases.csv").write_text("input,expected,out\na,yes,yes\n")
    ek.Suite.load(directory).accept()

    def run_pytest():
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(
            [sys.executable, "-m", "pytest"], capture_output=True, env=environment
        )

    assert run_pytest().returncode == 0
    (directory / "cases.csv").write_text("input,expected,out\na,yes,no\n")
    failed_result = run_pytest()
    assert failed_result.returncode == 1 and b"fell from 100.0% to 0.0%" in failed_result.stdout
