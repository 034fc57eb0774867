"""Tests that execute the notebooks in notebooks/ with papermill."""

import shutil
from pathlib import Path

import nbformat
import papermill
import pytest
from provider import get_user_text

import evalkit as ek

pytestmark = pytest.mark.notebook


@pytest.fixture
def execute_notebook(repository, examples, monkeypatch):
    """A function that runs a notebook in its own directory, outside git, and returns its output."""
    monkeypatch.delenv("EVALKIT_HOME")
    Path("notebooks").mkdir()

    def read_dataset_files():
        files = (file for file in examples.rglob("*.*") if "__pycache__" not in file.parts)
        return {file: file.read_bytes() for file in files}

    def execute_notebook(name, **parameters):
        path = shutil.copy(repository / f"notebooks/{name}.ipynb", "notebooks")
        original_files = read_dataset_files()
        cells = nbformat.read(path, as_version=4).cells
        assert not any(cell.get("outputs") for cell in cells)
        assert sum("parameters" in cell.metadata.get("tags", ()) for cell in cells) == 1
        executed_notebook = papermill.execute_notebook(
            path, None, parameters, cwd="notebooks", progress_bar=False
        )
        assert read_dataset_files() == original_files
        return str([cell.get("outputs") for cell in executed_notebook.cells])

    return execute_notebook


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("quick_start", "support-triage.html"),
        ("trends", "No run is stored yet"),
        ("regression_report", "the edit on line 9"),
    ],
)
def test_notebook_runs_without_an_api_key_and_creates_no_store(
    name, expected_text, execute_notebook
):
    assert expected_text in execute_notebook(name)
    assert not list(Path().rglob(".evalkit"))


def test_trends_notebook_reads_cli_runs_and_calls_no_model(execute_notebook, evalkit, provider):
    suite_path = "datasets/support-triage/claude.yaml"
    team_by_input = (
        ek.load_cases("datasets/support-triage/cases.jsonl").set_index("input").expected_category
    )
    for get_category in (lambda body: team_by_input[get_user_text(body)], lambda body: "bug"):
        provider.reply_handler = lambda body, get_category=get_category: {
            "category": get_category(body)
        }
        assert evalkit("run", suite_path, "--no-cache").exit_code == 0
    for _ in range(2):  # iteration runs must not count towards `last=2` and hide the regression
        ek.Iteration(ek.Suite.load(suite_path)).run(cases="category=bug")
    runs = ek.list_runs()
    request_count = len(provider.requests)
    assert "The pass rate fell to 14.3%" in execute_notebook(
        "trends", suite_path=f"../{suite_path}", last=2
    )
    assert ek.list_runs().equals(runs) and len(provider.requests) == request_count
    assert list(Path().rglob(".evalkit")) == [Path(".evalkit")]
