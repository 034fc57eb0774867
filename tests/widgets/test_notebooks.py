import shutil
from pathlib import Path

import papermill
import pytest
from provider import get_system_text, get_user_text

import evalkit as ek

pytestmark = pytest.mark.notebook


@pytest.fixture
def execute_notebook(examples, repository):
    """A function that executes a notebook from `notebooks/` and returns its text output.

    It also asserts that the notebook changed no example file and created no file in `notebooks/`.
    """

    def read_example_files():
        files = (file for file in examples.rglob("*") if "__pycache__" not in file.parts)
        return {file: file.read_bytes() for file in files if file.is_file()}

    def execute_notebook(name, **parameters):
        Path("notebooks").mkdir()
        notebook_path = shutil.copy(repository / f"notebooks/{name}.ipynb", "notebooks")
        original_files = read_example_files()
        executed_notebook = papermill.execute_notebook(
            notebook_path, None, parameters, cwd="notebooks", progress_bar=False
        )
        assert read_example_files() == original_files
        assert [file.name for file in Path("notebooks").iterdir()] == [f"{name}.ipynb"]
        outputs = [output for cell in executed_notebook.cells for output in cell.get("outputs", [])]
        return "\n".join(
            output.get("text") or output["data"].get("text/plain", "") for output in outputs
        )

    return execute_notebook


def test_prompt_iteration_notebook_runs(execute_notebook):
    output_text = execute_notebook("prompt_iteration")
    assert "<Workbench for support-triage: 0 attempts>" in output_text
    assert "default 89.3%, edited 77.9%" in output_text
    assert "140 of 140 trials" in output_text


def test_spot_check_notebook_runs_without_an_api_key(execute_notebook):
    output_text = execute_notebook("judge_spot_check")
    assert "<Labelling quality: 0 of 20 labelled>" in output_text
    assert output_text.count("n 80, agreement 0.81, kappa 0.55") == 2
    assert "Stale: True\nJudged again: 80\nStale: False" in output_text.replace("\n\n", "\n")
    assert "30 labels imported" in output_text
    assert output_text.endswith("then run this cell again.\n")
    assert ek.list_runs().empty


def test_spot_check_notebook_runs_with_claude_and_user_labels(
    execute_notebook, examples, provider, tmp_path
):
    def build_judge_reply(body):
        tone = 2 * ("sorry" in get_user_text(body).lower())
        return {"explanation": "By its tone.", "factuality": 2, "tone": tone, "actionability": 2}

    provider.reply_handler = build_judge_reply
    run = ek.Suite.load(examples / "support-replies").run()
    session = ek.label(run, labeller="model-labelled").session
    for passed in (True, False, True):
        session.answer(passed)
    ratings_file = tmp_path / "mine.csv"
    ratings_file.write_text("me,bot\nyes,yes\nno,yes\nno,no\nyes,yes\n")
    ratings_parameters = {
        "ratings_file": str(ratings_file),
        "human_column": "me",
        "judge_column": "bot",
    }
    output_text = execute_notebook("judge_spot_check", use_claude=True, **ratings_parameters)
    assert "n 4, agreement 0.75" in output_text
    assert output_text.splitlines()[-1].startswith("<Agreement: n 3,")
    revised_rubric_requests = [
        body for body in provider.requests if "A promise or" in get_system_text(body)
    ]
    # Each of the 80 replies is judged once with each of the two rubrics.
    assert len(revised_rubric_requests) == len(provider.requests) / 2 == 80
