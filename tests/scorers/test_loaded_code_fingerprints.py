"""A fingerprint describes the loaded code, even if its source file has changed since import."""

import gc
import sys
from importlib.util import module_from_spec, spec_from_file_location

import pytest
from scorers.sample_projects import (
    CASES,
    SCORER_EDIT_SAMPLES,
    build_scorer_suite,
    import_project_module,
    is_stale,
    record_baseline,
    run_ipython_cells,
    write_project,
)

import evalkit as ek

pytestmark = pytest.mark.usefixtures("isolated_imports")


def test_loading_another_suite_does_not_change_a_fingerprint():
    sample = SCORER_EDIT_SAMPLES["fresh"]["variables"].replace('os.environ["GRADER_KEY"]', "1")
    first_suite = record_baseline(ek.Suite.load(write_project(sample, "first")))
    ek.Suite.load(
        write_project("import config\ndef check(output): return True\n# config.py\nURL = 1", "b")
    )
    assert not is_stale(first_suite)


def test_each_load_of_a_suite_fingerprints_the_code_it_imported():
    sample = """
        from config import LIMIT
        def check(output): return len(output) < LIMIT
        # config.py
        import os
        LIMIT = int(os.getenv("MAX_LENGTH", <<9||99>>))
    """
    original_suite = record_baseline(ek.Suite.load(write_project(sample)))
    edited_suite = ek.Suite.load(write_project(sample, edited=True))
    gc.collect()
    assert [is_stale(suite) for suite in (original_suite, edited_suite, original_suite)] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("sample_name", ["a pydantic Field", "a setting beside a key"])
def test_fingerprint_covers_a_module_loaded_by_file_path(sample_name, monkeypatch):
    def build_suite(directory, **options):
        module_path = (
            write_project(SCORER_EDIT_SAMPLES["stale"][sample_name], directory, **options)
            / "checks.py"
        )
        spec = spec_from_file_location("by_path", module_path)
        module = module_from_spec(spec)
        monkeypatch.setenv("GRADER_KEY", f"4f9a1c77b20e48d3{directory}")
        spec.loader.exec_module(module)
        return build_scorer_suite(module.check)

    record_baseline(build_suite("one"))
    assert not is_stale(build_suite("two")) and is_stale(build_suite("three", edited=True))


LOADED_CODE_SAMPLE_NAMES = [
    "a default",
    "a list in lower case",
    "a helper through its module",
    "a helper imported inside the function",
    "a constant behind two helpers",
    "a pydantic Field",
    "a pydantic validator",
    "a base class's method",
    "the default of a variable",
]


@pytest.mark.parametrize("sample_name", LOADED_CODE_SAMPLE_NAMES)
def test_a_source_edit_changes_the_fingerprint_only_after_reimport(sample_name):
    suite = record_baseline(ek.Suite.load(write_project(SCORER_EDIT_SAMPLES["stale"][sample_name])))
    write_project(
        "# Each line moves down.\n" + SCORER_EDIT_SAMPLES["stale"][sample_name], edited=True
    )
    assert not is_stale(suite)
    assert is_stale(ek.Suite.load("."))


@pytest.mark.parametrize(
    "sample_name", [*LOADED_CODE_SAMPLE_NAMES[:3], *LOADED_CODE_SAMPLE_NAMES[4:-1]]
)
def test_a_source_edit_between_import_and_fingerprinting_is_ignored(sample_name):
    write_project(SCORER_EDIT_SAMPLES["stale"][sample_name])
    loaded_scorer = import_project_module().check
    write_project(SCORER_EDIT_SAMPLES["stale"][sample_name], edited=True)
    assert not is_stale(record_baseline(build_scorer_suite(loaded_scorer)))
    for module_name in sys.modules.keys() & {"helpers", "config"}:
        del sys.modules[module_name]
    assert is_stale(ek.Suite.load("."))


def test_a_cosmetic_edit_between_import_and_fingerprinting_is_not_stale():
    sample = SCORER_EDIT_SAMPLES["fresh"]["comments, docstrings, hints and layout"]
    write_project(sample)
    loaded_scorer = import_project_module().check
    write_project(sample, edited=True)
    record_baseline(build_scorer_suite(loaded_scorer))
    assert not is_stale(ek.Suite.load("."))


def test_mutating_a_bound_instance_makes_the_baseline_stale():
    write_project(SCORER_EDIT_SAMPLES["stale"]["an object that is set up by its methods"])
    suite = record_baseline(build_scorer_suite(import_project_module().check))
    import_project_module().check.ban("b")
    assert is_stale(suite)


def test_fingerprint_after_autoreload_matches_a_new_process():
    sample = """
        import re
        class Rules:
            def fits(self, text): return bool(re.match(<<"[a-z]"||".">>, text))
        def check(output): return Rules().fits(output)
    """
    write_project(sample)
    new_source = (write_project(sample, "edited", edited=True) / "checks.py").read_text()
    cells = [
        "%load_ext autoreload\n%autoreload 2",
        "import checks, os, pathlib, evalkit as ek",
        f"suite = ek.Suite({CASES}, ek.Recorded(), [checks.check], name='s')",
        f"pathlib.Path('checks.py').write_text({new_source!r}); os.utime('checks.py', (3e9, 3e9))",
        "suite.accept()",
    ]
    run_ipython_cells(cells)
    assert not is_stale(ek.Suite.load("."))


def test_fingerprint_covers_a_function_without_source():
    def build_scorer(limit):
        namespace = {}
        exec(
            f"calls = []\nLIMIT = {limit}\ndef check(output): return not calls.append(LIMIT)",
            namespace,
        )
        return namespace["check"]

    assert not is_stale(record_baseline(build_scorer_suite(build_scorer(9))))
    assert not is_stale(build_scorer_suite(build_scorer(9)))
    assert is_stale(build_scorer_suite(build_scorer(99)))
