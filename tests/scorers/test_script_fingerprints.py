"""A scorer in a notebook, a test module or a suite's script is hashed by what it names."""

import sys
from pathlib import Path

import pytest
from scorers.sample_projects import (
    CASES,
    SCORER_EDIT_SAMPLES,
    build_scorer_suite,
    is_stale,
    record_baseline,
    run_ipython_cells,
    run_subprocess,
    write_project,
)

import evalkit as ek

pytestmark = pytest.mark.usefixtures("isolated_imports")

SCRIPT_HEADER = "from evalkit import Suite\nSUITE_TYPE = Suite\n"
# A script's top-level statements are not hashed, and the scorer does not name this list.
UNDETECTED_IN_A_SCRIPT = {"a list that another module adds to"}


@pytest.mark.parametrize("sample_name", SCORER_EDIT_SAMPLES["stale"])
def test_an_edit_to_a_script_that_can_change_a_score_is_stale(sample_name, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", "one")
    sample = SCRIPT_HEADER + SCORER_EDIT_SAMPLES["stale"][sample_name]
    assert not is_stale(record_baseline(ek.Suite.load(write_project(sample))))
    assert not is_stale(ek.Suite.load("."))
    edited_suite = ek.Suite.load(write_project(sample, edited=True))
    assert is_stale(edited_suite) == (sample_name not in UNDETECTED_IN_A_SCRIPT)


def test_editing_the_task_in_the_scorers_script_is_a_regression_and_not_stale():
    sample = """
        import sys
        from pathlib import Path
        import evalkit as ek
        HERE = Path(__file__).parent
        PROMPT = (HERE / "prompt.txt").read_text()
        def is_polite(output): return output not in (HERE / "banned.txt").read_text().split()
        cases = [{"input": str(index)} for index in range(12)]
        suite = ek.Suite(cases, lambda input: <<"hello"||"idiot">>, [is_polite], name="s", dir=HERE)
        print(getattr(suite, sys.argv[1])(progress=False))
        # prompt.txt
        <<Be kind.||Be rude.>>
        # banned.txt
        idiot
    """
    run_subprocess(sys.executable, write_project(sample, "one") / "checks.py", "accept")
    Path("one").rename("two")
    script = write_project(sample, "two", edited=True) / "checks.py"
    assert "regressed" in run_subprocess(sys.executable, script, "check").lower()
    Path("two/banned.txt").write_text("")
    assert "changed in banned.txt" in run_subprocess(sys.executable, script, "check")


def test_a_notebook_scorer_tracks_the_helpers_and_constants_that_it_names():
    Path("banned.txt").write_text("maybe")
    edits = [
        "PROMPT = 'unrelated'; word = 1",
        "def unused(): pass",
        "LIMIT = 210",
        "WORDS.append('b')",
        "def shorten(text): return text[:2]",
        "class Rules:\n    limit = 99",
        "open('banned.txt', 'w').close()",
    ]
    cells = [
        "import evalkit as ek\nLIMIT, WORDS, CALLS, verdicts = 120, ['a'], [], []",
        "class Rules:\n    limit = 9",
        "%time 1\ndef shorten(text): return text[:1]",
        "def check(output):\n"
        "    CALLS.append([word for word in WORDS] + [open('banned.txt').read()])\n"
        "    return len(shorten(output)) < LIMIT + Rules.limit",
        f"suite = ek.Suite({CASES}, ek.Recorded(), [check], name='s')\nsuite.accept()",
    ]
    for edit in edits:
        cells += [edit, "verdicts.append(suite.check().verdict)\nsuite.accept()"]
    stdout = run_ipython_cells([*cells, "print(*verdicts)"])
    assert stdout.split()[-len(edits) :] == ["pass"] * 2 + ["invalid"] * 5


def test_a_judge_that_a_scorer_holds_counts_by_its_rubric():
    def build_suite(rubric):
        judge = ek.judge(rubric, model="claude-haiku-5-5")
        return build_scorer_suite(lambda output: bool(judge))

    record_baseline(build_suite("Is polite."))
    assert not is_stale(build_suite("Is polite."))
    assert is_stale(build_suite("Is English."))
