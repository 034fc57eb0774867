"""Helpers that write and load sample scorer projects, in their original or edited version."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import yaml

import evalkit as ek
from evalkit.suite.importer import SuiteImporter

SCORER_EDIT_SAMPLES = yaml.safe_load(
    (Path(__file__).parent / "scorer_edits.yaml").read_text("utf-8")
)
CASES = [{"id": "a", "output": "yes"}, {"id": "b", "output": "no"}]
EDIT_MARKER_PATTERN = re.compile(r"<<(.*?)\|\|(.*?)>>", re.DOTALL)


def write_project(sample, directory=".", edited=False):
    """Write the files of `sample` and a suite.yaml to `directory`, and return its path.

    `sample` starts with the source of checks.py. A line such as `# helpers.py` starts another
    file. Each `<<old||new>>` marker expands to `new` if `edited` is true, otherwise to `old`.
    """
    text = EDIT_MARKER_PATTERN.sub(r"\2" if edited else r"\1", dedent(sample))
    names_and_contents = re.split(r"(?m)^# (\S+\.\w+)\n", f"# checks.py\n{text}")[1:]
    suite_config = {
        "name": "s",
        "cases": CASES,
        "task": {"column": "output"},
        "scorers": [{"function": "checks:check"}],
    }
    for file_name, content in [
        ("suite.yaml", yaml.dump(suite_config)),
        *zip(names_and_contents[::2], names_and_contents[1::2], strict=True),
    ]:
        Path(directory, file_name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, file_name).write_text(content, encoding="utf-8")
    return Path(directory)


def is_stale(suite):
    """Return whether the baseline of `suite` is stale. If it is not, the check must pass."""
    check = suite.check(progress=False)
    stale = any("stale" in reason for reason in check.reasons)
    assert check.verdict == ("invalid" if stale else "pass"), check
    return stale


def record_baseline(suite):
    suite.accept(progress=False)
    return suite


def run_subprocess(*command, **environment):
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def import_project_module(name="checks"):
    sys.path.insert(0, str(Path.cwd()))
    importlib.invalidate_caches()
    return importlib.import_module(name)


def build_scorer_suite(scorer):
    return ek.Suite(CASES, ek.Recorded(), [ek.scorer(scorer, name="check")], name="s")


def load_sample_scorer(sample, directory=".", edited=False):
    return SuiteImporter(write_project(sample, directory, edited)).import_function("checks:check")


def run_ipython_cells(cells, **environment):
    """Run `cells` in an IPython subprocess and return its stdout."""
    run_cell_statement = (
        "IPython.InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()"
    )
    script = f"import IPython\nfor cell in {cells}: {run_cell_statement}"
    return run_subprocess(sys.executable, "-c", script, IPYTHONDIR=str(Path.cwd()), **environment)
