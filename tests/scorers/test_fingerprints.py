"""A scorer's fingerprint changes with edits that can affect its scores."""

import copy
import os
import shutil
import sys
from pathlib import Path

import pydantic
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from scorers.sample_projects import (
    SCORER_EDIT_SAMPLES,
    build_scorer_suite,
    import_project_module,
    is_stale,
    load_sample_scorer,
    record_baseline,
    run_subprocess,
    write_project,
)

import evalkit as ek
from evalkit._utils.fingerprint import compute_fingerprint

pytestmark = pytest.mark.usefixtures("isolated_imports")


# These edits cannot change a score, but they change a module, a data file or a bound argument.
FLAGGED_HARMLESS_SAMPLES = {
    "code that it does not use",
    "a global named like a captured variable",
    "a helper that moves",
    "the order of a set or dict",
    "variables in objects",
    "variables and the clock in a constructor",
    "a cache that is kept in a file",
}


@pytest.mark.parametrize("sample_name", SCORER_EDIT_SAMPLES["stale"])
def test_an_edit_that_can_change_a_score_makes_the_baseline_stale(sample_name, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", "one")
    sample = SCORER_EDIT_SAMPLES["stale"][sample_name]
    assert not is_stale(record_baseline(ek.Suite.load(write_project(sample))))
    assert not is_stale(ek.Suite.load("."))
    assert is_stale(ek.Suite.load(write_project(sample, edited=True)))


@pytest.mark.parametrize("sample_name", SCORER_EDIT_SAMPLES["fresh"])
def test_a_baseline_survives_neutral_edits_calls_paths_and_credentials(sample_name, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", "4f9a1c77b20e48d3a561")
    monkeypatch.setenv("LIMIT", "7")
    sample = SCORER_EDIT_SAMPLES["fresh"][sample_name]
    original_suite = record_baseline(ek.Suite.load(write_project(sample, "here")))
    assert not is_stale(original_suite)
    monkeypatch.setenv("GRADER_KEY", "08be52d6c3714fa9e0b2")
    monkeypatch.delenv("LIMIT")
    directory = shutil.copytree("here", "some/where else")
    edited_suite = ek.Suite.load(write_project(sample, directory, edited=True))
    assert is_stale(edited_suite) == (sample_name in FLAGGED_HARMLESS_SAMPLES)
    # Loading the edited sample replaced the modules of original_suite.
    assert not is_stale(original_suite)


@pytest.mark.parametrize(
    "sample",
    [
        "from pydantic import BaseModel\nclass Reply(BaseModel):\n    size: <<int||float>> = 1",
        "from pydantic import validate_call\n@validate_call\ndef parse(size: <<int||str>>): pass",
    ],
)
def test_an_annotation_that_can_affect_behaviour_counts(sample):
    sample += "\ndef check(output): return True"
    record_baseline(ek.Suite.load(write_project(sample)))
    assert is_stale(ek.Suite.load(write_project(sample, edited=True)))


def test_fingerprints_are_stable_across_processes_and_python_versions(monkeypatch, repository):
    """EVALKIT_OTHER_PYTHONS lists extra interpreters to test. Each needs pydantic and pandas."""
    monkeypatch.setenv("GRADER_KEY", "one")
    monkeypatch.setenv("PYTHONPATH", str(repository))
    samples = dict(sorted((SCORER_EDIT_SAMPLES["stale"] | SCORER_EDIT_SAMPLES["fresh"]).items()))
    del samples["variables and the clock in a constructor"]  # it has a timestamp as an attribute
    del samples["a library's base class"]  # its inherited attributes depend on the Python version
    expected_fingerprints = {
        sample_name: compute_fingerprint(load_sample_scorer(sample, f"all/{sample_name}"))
        for sample_name, sample in samples.items()
    }
    script = """if True:
        from pathlib import Path
        from evalkit.suite.importer import SuiteImporter
        from evalkit._utils.fingerprint import compute_fingerprint
        for directory in sorted(Path("all").iterdir()):
            function = SuiteImporter(directory).import_function("checks:check")
            print(f"{directory.name}={compute_fingerprint(function)}")
    """
    for python in [sys.executable, *os.environ.get("EVALKIT_OTHER_PYTHONS", "").split()]:
        lines = run_subprocess(python, "-c", script, PYTHONHASHSEED="random").splitlines()
        assert dict(line.split("=") for line in lines) == expected_fingerprints


def test_cli_baseline_is_valid_in_another_checkout_until_the_scorer_changes(evalkit, monkeypatch):
    sample = SCORER_EDIT_SAMPLES["stale"]["a setting beside a key"]
    monkeypatch.setenv("GRADER_KEY", "4f9a1c77b20e48d3a561")
    assert evalkit("accept", write_project(sample, "laptop")).exit_code == 0
    shutil.copytree("laptop", "runner/work")
    monkeypatch.chdir("runner")
    assert "passed" in run_subprocess(
        sys.executable, "-m", "evalkit", "check", "work", GRADER_KEY="08be52d6c3714fa9e0b2"
    )
    result = evalkit("check", write_project(sample, "work", edited=True))
    assert result.exit_code == 2 and "stale" in result.stdout


def test_sdk_client_fingerprint_covers_its_options_but_not_its_api_key(provider, monkeypatch):
    sample = """
        import os
        import anthropic
        client = anthropic.Anthropic(api_key=os.environ["GRADER_KEY"], max_retries=<<2||0>>)
        def check(output):
            messages = [{"role": "user", "content": output}]
            return client.messages.create(model="claude-haiku-5-5", max_tokens=9, messages=messages)
    """
    monkeypatch.setenv("GRADER_KEY", os.environ["ANTHROPIC_API_KEY"])
    original_fingerprint = compute_fingerprint(load_sample_scorer(sample))
    monkeypatch.setenv("GRADER_KEY", "two")
    assert (
        compute_fingerprint(load_sample_scorer(sample))
        == original_fingerprint
        != compute_fingerprint(load_sample_scorer(sample, edited=True))
    )


SCORER_FACTORY_SOURCE = """
    import functools, os
    from dataclasses import dataclass
    def make(who, limit): return lambda output: bool(who) and len(output) < limit
    def under(who, output, limit): return len(output) < limit
    @dataclass
    class Grader:
        who: str
        limit: int
        def __call__(self, output): return len(output) < self.limit
        @classmethod
        def from_env(cls, limit): return cls(who=os.getenv("GRADER_KEY"), limit=limit)
    def build(limit):
        who = os.getenv("GRADER_KEY", "nobody")
        return
"""


@pytest.mark.parametrize(
    "scorer_expression",
    [
        "make(who, limit)",
        "Grader(limit=limit, who=who)",
        "Grader.from_env(limit)",
        "functools.partial(under, who, limit=limit)",
        "lambda output: bool(who) and len(output) < limit",
    ],
)
def test_factory_built_scorer_fingerprint_covers_arguments_but_not_credentials(
    scorer_expression, monkeypatch
):
    write_project(f"{SCORER_FACTORY_SOURCE.rstrip()} {scorer_expression}")
    build_scorer = import_project_module().build
    monkeypatch.setenv("GRADER_KEY", "4f9a1c77b20e48d3a561")
    record_baseline(build_scorer_suite(build_scorer(9)))
    monkeypatch.setenv("GRADER_KEY", "08be52d6c3714fa9e0b2")
    assert not is_stale(build_scorer_suite(build_scorer(9)))
    assert is_stale(build_scorer_suite(build_scorer(99)))


def test_dynamic_pydantic_model_fingerprint_covers_field_constraints():
    def build_model(limit):
        return pydantic.create_model("Reply", text=(str, pydantic.Field(max_length=limit)))

    assert (
        compute_fingerprint(build_model(9))
        == compute_fingerprint(build_model(9))
        != compute_fingerprint(build_model(99))
    )


def test_factory_built_scorer_fingerprint_covers_a_captured_module():
    sample = SCORER_EDIT_SAMPLES["stale"]["a module that a closure holds"]
    factories = (
        load_sample_scorer(sample, edited=edited).__globals__["make"]
        for edited in (False, False, True)
    )
    original, reloaded, edited = (compute_fingerprint(factory()) for factory in factories)
    assert original == reloaded != edited


SETTING_VALUES = st.recursive(
    st.none() | st.integers() | st.text("1a,'[]"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
)


@given(SETTING_VALUES, SETTING_VALUES)
def test_two_settings_share_a_fingerprint_only_if_they_are_equal(first_setting, second_setting):
    def build_scorer(setting):
        def check(output, setting=setting):
            return output == setting

        return check

    first, copied, second = (
        compute_fingerprint(build_scorer(value))
        for value in (first_setting, copy.deepcopy(first_setting), second_setting)
    )
    assert first == copied and (first == second) == (first_setting == second_setting)


@pytest.mark.parametrize("edited", [False, True])
def test_editing_a_tool_function_changes_the_task(provider, edited):
    sample = SCORER_EDIT_SAMPLES["stale"]["a helper through its module"]
    sample = sample.replace("import helpers\n", "import helpers\ndef always(output): return True\n")
    suite_config = {
        "cases": [{"input": "a"}],
        "task": {"model": "claude-haiku-5-5", "tools": ["checks:check"]},
        "scorers": [{"function": "checks:always"}],
    }

    def load_suite_with_tool(edited):
        write_project(sample, edited=edited)
        Path("suite.yaml").write_text(yaml.dump(suite_config))
        return ek.Suite.load(".")

    record_baseline(load_suite_with_tool(False))
    # accept() starts a new run only if the task has changed.
    assert bool(load_suite_with_tool(edited).accept(progress=False).run) == edited
