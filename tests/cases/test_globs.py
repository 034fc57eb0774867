"""Loading cases from a glob pattern, and variants that override the suite's cases."""

from pathlib import Path

import pytest

import evalkit as ek


def echo_input(input):
    return input


@pytest.fixture
def cases_directory():
    Path("evals/more").mkdir(parents=True)
    Path("evals/a.jsonl").write_text('{"id": "a", "input": "a", "expected": "a"}\n')
    Path("evals/empty.jsonl").touch()
    Path("evals/more/b.csv").write_text("Input,Expected\nb,b\n")
    Path("evals/more/~$b.xlsx").write_text("a lock file")
    return Path("evals")


def test_a_glob_reads_every_table_except_files_that_evalkit_writes(cases_directory):
    suite = ek.Suite(cases_directory / "**" / "*", echo_input, ek.exact())
    assert (suite.name, suite.dir) == ("evals", cases_directory.resolve())
    suite.accept()
    reloaded_suite = ek.Suite("evals/**/*", echo_input, ek.exact())
    assert reloaded_suite.cases.input.tolist() == ["a", "b"] and reloaded_suite.check()


def test_glob_errors_include_the_file_names(cases_directory):
    (cases_directory / "z.jsonl").write_text('\n{"id": "a", "input": "z"}\n')
    with pytest.raises(ek.DataError, match=r"z.jsonl, line 2: .* by evals.a.jsonl, line 1"):
        ek.load_cases("evals/*.jsonl")
    with pytest.raises(ek.DataError, match="no file matches"):
        ek.load_cases("evals/*.yaml")


def test_brackets_in_an_existing_path_are_not_glob_syntax():
    Path("set [2]").mkdir()
    Path("set [2]/cases [1].csv").write_text("input\na\n")
    assert len(ek.load_cases("set [2]/cases [1].csv")) == len(ek.load_cases("set [2]/*.csv")) == 1


def test_add_and_graduate_edit_the_correct_files_of_a_glob(cases_directory, evalkit):
    Path("suite.yaml").write_text("cases: evals/**/*\ntask: {column: input}\nscorers: [exact]\n")
    assert "duplicate of a" in evalkit("add", ".", "--input", "a", "--expected", "a").stdout
    assert "Added 1" in evalkit("add", ".", "--input", "c", "--expected", "c").stdout
    assert (cases_directory / "more" / "b.csv").read_text().endswith("c,c\n")
    suite = ek.Suite("evals/**/*", echo_input, ek.exact())
    suite.run()
    suite.graduate(min_runs=1, min_versions=1)
    assert ek.load_cases("evals/**/*").must_pass.tolist() == [True] * 3


def test_a_variant_applies_the_column_mapping_to_its_own_cases():
    columns = {"input": "q", "expected": "a"}
    suite = ek.Suite([{"q": "x", "a": "x"}], echo_input, ek.mentions(), columns=columns)
    run = suite.variant("french", cases=[{"q": "y ou z", "a": "y"}, {"q": "z", "a": "z"}]).run()
    assert run.trials.status.tolist() == ["fail", "pass"] and len(suite.cases) == 1
    for tested_run in (run, ek.load_run(run.id)):
        assert [trial.to_dict()["expected"] for trial in tested_run] == ["y", "z"]


def test_add_and_graduate_treat_the_same_input_in_two_files_as_two_cases():
    for name, expected in (("a", "wrong"), ("b", "q")):
        Path(f"{name}.csv").write_text(f"input,expected\nq,{expected}\n")
    suite = ek.Suite("*.csv", echo_input, ek.exact())
    suite.run()
    suite.graduate(min_runs=1, min_versions=1)
    assert ["must_pass" in Path(f"{name}.csv").read_text() for name in "ab"] == [False, True]
    assert len(suite.add({"input": "new", "expected": "new"}).added) == 1


def test_a_glob_that_matches_unreviewed_candidates_is_rejected(cases_directory):
    (cases_directory / "candidates.csv").write_text(
        "keep,input,expected,tags\n,c,c,model-written\n"
    )
    with pytest.raises(ek.DataError, match="holds candidates"):
        ek.Suite("evals/**/*", echo_input, ek.exact())
