"""The files that a scorer reads or declares make its baseline and labels stale."""

import json
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
import yaml
from scorers.sample_projects import (
    CASES,
    import_project_module,
    is_stale,
    record_baseline,
    run_subprocess,
    write_project,
)

import evalkit as ek

pytestmark = pytest.mark.usefixtures("isolated_imports")

HEADER = "import json\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"
APP_SUITE = {
    "name": "s",
    "cases": [{"id": f"c{index}", "input": str(index)} for index in range(12)],
    "task": {"function": "app:answer"},
    "scorers": [{"function": "checks:check"}],
}
GLOB_SAMPLE = """
RULES = [json.loads(path.read_text()) for path in sorted(HERE.glob("rules/*.json"))]
def check(output): return all(len(output) <= rule["max"] for rule in RULES)
# rules/length.json
{"max": <<120||210>>}
# app.py
def answer(input): return "x" * <<100||200>>
"""
PATH_SAMPLE = """
LINK = json.loads((HERE / "links.json").read_text())["refunds"]
def check(output): return LINK in output
# links.json
{"refunds": <<"/help/refunds"||"/none/such">>}
# app.py
def answer(input): return <<"/help/refunds"||"/none/such">>
"""
CALL_SAMPLE = """
def check(output): return output not in (HERE / "banned.txt").read_text().split()
# banned.txt
<<idiot||>>
# app.py
def answer(input): return <<"hello"||"idiot">>
"""
BANNED_FILE = "\n# banned.txt\n<<maybe||never>>\nperhaps\n"
READERS = {
    "at import": "WORDS = read()\ndef check(output): return output not in WORDS",
    "in a call": "def check(output): return output not in read()",
    "in a coroutine": "async def check(output): return output not in read()",
    "in a cached function": """
import functools
@functools.cache
def load(): return read()
def check(output): return output not in load()""",
    "into a global": """
WORDS = []
def check(output):
    WORDS[:] = WORDS or read().split()
    return output not in WORDS""",
    "in a thread": """
import threading
def check(output):
    thread = threading.Thread(target=read)
    thread.start(), thread.join()
    return True""",
    "in a thread pool": """
from concurrent.futures import ThreadPoolExecutor
POOL = ThreadPoolExecutor(1)
POOL.submit(int).result()
def check(output): return output not in POOL.submit((HERE / "banned.txt").read_text).result()""",
    "in a module that a call imports dynamically": """
import importlib
def check(output): return output not in importlib.import_module("helpers").WORDS
# helpers.py
import pathlib
WORDS = pathlib.Path(__file__).with_name("banned.txt").read_text()""",
}


def build_reader_sample(reader_name):
    read_source = 'def read(): return (HERE / "banned.txt").read_text()\n'
    return HEADER + read_source + READERS[reader_name] + BANNED_FILE


def write_app_project(sample, edited=False):
    write_project(HEADER + sample, edited=edited)
    Path("suite.yaml").write_text(yaml.dump(APP_SUITE))


def read_recorded_files(directory="."):
    header = Path(directory, "s.baseline.jsonl").read_text().splitlines()[0]
    return json.loads(header)["setup"]["scorers"]["check"].get("files", {})


@pytest.mark.parametrize(
    ("sample", "file_name"),
    [(GLOB_SAMPLE, "rules/length.json"), (PATH_SAMPLE, "links.json"), (CALL_SAMPLE, "banned.txt")],
    ids=["an anagram", "a path", "a read in the call"],
)
def test_a_data_file_that_is_loosened_as_the_app_regresses_is_stale(evalkit, sample, file_name):
    write_app_project(sample)
    assert evalkit("accept", ".").exit_code == 0
    assert evalkit("check", ".").exit_code == 0
    write_app_project(sample, edited=True)
    run_count = len(ek.list_runs())
    result = evalkit("check", ".")
    assert result.exit_code == 2 and len(ek.list_runs()) == run_count
    assert f"is stale: scorer 'check' changed in {file_name}." in " ".join(result.stdout.split())
    assert evalkit("accept", ".").exit_code == 0
    assert evalkit("check", ".").exit_code == 0


def test_accept_measures_an_unchanged_prompt_again_after_a_data_file_changes(provider):
    write_project(HEADER + CALL_SAMPLE)
    Path("suite.yaml").write_text(yaml.dump(APP_SUITE | {"task": {"model": "claude-haiku-5-5"}}))
    suite = record_baseline(ek.Suite.load("."))
    assert suite.accept(progress=False).measured_case_count == 0
    Path("banned.txt").write_text("")
    assert suite.accept(progress=False).measured_case_count == 12
    assert not is_stale(suite)


@pytest.mark.parametrize(
    "listing",
    [
        'list(HERE.glob("rules/*.json"))',
        'list(HERE.rglob("*.json"))',
        '__import__("glob").glob(f"{HERE}/rules/*.json")',
        'list((HERE / "rules").iterdir())',
        'list(__import__("os").walk(HERE / "rules"))',
    ],
)
def test_adding_or_removing_a_listed_file_is_stale(listing):
    sample = f"{HEADER}NAMES = {listing}\ndef check(output): return True\n# rules/a.json\n1"
    record_baseline(ek.Suite.load(write_project(sample)))
    Path("README.md").write_text("Unrelated.")
    assert not is_stale(ek.Suite.load("."))
    Path("rules/b.json").write_text("2")
    assert is_stale(ek.Suite.load("."))
    record_baseline(ek.Suite.load("."))
    Path("rules/a.json").unlink()
    assert is_stale(ek.Suite.load("."))


@pytest.mark.parametrize("reader_name", READERS)
def test_a_read_is_recorded_identically_by_every_run_and_clone(reader_name, monkeypatch):
    sample = build_reader_sample(reader_name)
    suite = ek.Suite.load(write_project(sample, "first"))
    suite.run(progress=False)
    record_baseline(suite)
    clone = Path(shutil.copytree("first", "other [1]/clone")).absolute()
    for path in clone.iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    expected_files = read_recorded_files("first")
    monkeypatch.chdir(clone)
    assert not is_stale(ek.Suite.load("."))
    record_baseline(ek.Suite.load("."))
    assert read_recorded_files() == expected_files
    Path("banned.txt").write_text("never")
    assert "changed in banned.txt" in ek.Suite.load(".").check().reasons[0]


def test_a_module_imported_before_evalkit_has_the_same_files_as_under_the_cli():
    write_project(build_reader_sample("at import"))
    run_subprocess(sys.executable, "-m", "evalkit", "accept", ".")
    expected_header = Path("s.baseline.jsonl").read_text().splitlines()[0]
    Path("s.baseline.jsonl").unlink()
    suite_source = f"ek.Suite({CASES}, ek.Recorded(), [checks.check], name='s')"
    run_subprocess(sys.executable, "-c", f"import checks, evalkit as ek; {suite_source}.accept()")
    assert Path("s.baseline.jsonl").read_text().splitlines()[0] == expected_header
    assert list(read_recorded_files()) == ["banned.txt", "checks.py"]


def test_a_cached_read_counts_even_if_the_scorer_was_not_its_first_caller():
    write_project(build_reader_sample("in a cached function"))
    checks = import_project_module()
    checks.load()
    record_baseline(ek.Suite(CASES, ek.Recorded(), [checks.check], name="s"))
    assert "banned.txt" in read_recorded_files()


@pytest.mark.parametrize("reader_name", ["at import", "in a cached function", "into a global"])
def test_results_from_a_files_old_content_are_not_recorded_as_current(reader_name):
    sample = build_reader_sample(reader_name)
    suite = record_baseline(ek.Suite.load(write_project(sample)))
    write_project(sample, edited=True)
    with pytest.warns(UserWarning, match="banned.txt changed after a scorer read it"):
        record_baseline(suite)
    assert is_stale(ek.Suite.load("."))
    assert not is_stale(record_baseline(ek.Suite.load(".")))


def test_reads_are_recorded_while_the_task_runs_in_other_processes():
    write_app_project(CALL_SAMPLE)
    suite = ek.Suite.load(".")
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as executor:
        suite.accept(executor=executor, progress=False)
    assert list(read_recorded_files()) == ["banned.txt", "checks.py"]


def test_one_file_per_case_is_kept_by_a_partial_accept():
    sample = """
def check(output, id): return output == (HERE / "golden" / f"{id}.txt").read_text().strip()
# golden/a.txt
yes
# golden/b.txt
no"""
    suite = ek.Suite.load(write_project(HEADER + sample))
    suite.accept(only=["a"], progress=False)
    suite = ek.Suite.load(".")
    suite.accept(only=["b"], progress=False)
    assert list(read_recorded_files()) == ["checks.py", "golden/a.txt", "golden/b.txt"]
    assert suite.check(only=["a"], progress=False).verdict == "pass"
    Path("golden/b.txt").write_text("maybe")
    assert "changed in golden/b.txt" in suite.check(only=["a"]).reasons[0]


def test_outputs_credentials_ignored_files_and_the_tasks_inputs_are_not_recorded():
    sample = """
import os, traceback, uuid
CACHE = json.loads((HERE / "cache.json").read_text())
def check(output):
    traceback.format_stack()
    for name in NAMES: (HERE / name).read_bytes()
    with open(HERE / "scores.log", "a") as log: log.write(output)
    (temporary_path := HERE / uuid.uuid4().hex).write_text("[1]")
    os.replace(temporary_path, HERE / "cache.json")
    return (HERE / f"out-{output}.txt").read_text() is not None
NAMES = [".env", "api_key.txt", "secrets.toml", "s.labels.jsonl", "t.recording.jsonl", "local.json",
    "venv/lib/site-packages/data.txt", "scores.log", "rules.txt"]
# app.py
from pathlib import Path
def answer(input):
    Path(f"out-{input}.txt").write_text(Path("prompt.md").read_text())
    return input
# cache.json
[]
# prompt.md
Be brief.
# api_key.txt
4f9a1c77b20e48d3a561
"""
    write_app_project(sample)
    run_subprocess("git", "init", "-q")
    Path(".gitignore").write_text("local.json\n")
    for name in map(Path, import_project_module().NAMES):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.touch()
    Path(".env").write_text("LIMIT=9\n")
    assert not is_stale(record_baseline(ek.Suite.load(".")))
    assert list(read_recorded_files()) == ["checks.py", "rules.txt"]


def test_an_extract_function_depends_on_the_files_that_it_reads():
    Path("prefix.txt").write_text("y")
    scorer = ek.regex(".", extract=lambda output: Path("prefix.txt").read_text() + output)
    suite = record_baseline(ek.Suite(CASES, ek.Recorded(), [scorer], name="s"))
    assert not is_stale(suite)
    Path("prefix.txt").write_text("n")
    assert is_stale(suite)


def load_declaring_suite(**options):
    write_project("def check(output): return True")
    config = yaml.safe_load(Path("suite.yaml").read_text())
    config["scorers"][0] |= options
    Path("suite.yaml").write_text(yaml.dump(config))
    return ek.Suite.load(".")


def test_a_new_version_is_stale():
    record_baseline(load_declaring_suite(version=1))
    assert not is_stale(load_declaring_suite(version="1"))
    assert is_stale(load_declaring_suite(version=2))


@pytest.mark.parametrize("entry", ["data/rules.db", "data/*.db", "data"])
def test_a_declared_file_is_named_when_it_changes(entry):
    Path("data").mkdir()
    Path("data/rules.db").write_bytes(b"\0\1")
    record_baseline(load_declaring_suite())
    assert is_stale(load_declaring_suite(depends_on=entry))
    suite = record_baseline(load_declaring_suite(depends_on=[entry]))
    assert not is_stale(suite)
    Path("data/rules.db").write_bytes(b"\0\2")
    assert "changed in data/rules.db" in suite.check().reasons[0]


def test_a_declared_variable_is_named_when_it_changes(monkeypatch):
    monkeypatch.setenv("LIMIT", "120")
    suite = record_baseline(load_declaring_suite(depends_on="$LIMIT"))
    assert not is_stale(suite)
    monkeypatch.setenv("LIMIT", "210")
    assert "changed in $LIMIT" in suite.check().reasons[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depends_on": "missing.txt"}, "no file matches 'missing.txt'"),
        ({"depends_on": "$GRADER_TOKEN"}, "GRADER_TOKEN holds a credential"),
        ({"depends_on": [3]}, "depends_on must be"),
        ({"version": [3]}, "version must be"),
    ],
)
def test_an_invalid_declaration_is_rejected(options, message, monkeypatch):
    monkeypatch.setenv("GRADER_TOKEN", "4f9a1c77b20e48d3a561")
    with pytest.raises(ek.ConfigError, match=message):
        record_baseline(load_declaring_suite(**options))


def test_labels_are_stale_after_a_data_file_changes_until_they_are_rejudged():
    write_app_project(CALL_SAMPLE)
    suite = ek.Suite.load(".")
    session = ek.label(suite.run(progress=False), size=4).session
    for _ in range(4):
        session.answer(True)
    assert suite.rejudge(progress=False) == 0
    write_app_project(CALL_SAMPLE, edited=True)
    suite = ek.Suite.load(".")
    agreement = suite.run(progress=False).agreement()
    assert (agreement.n, agreement.stale) == (4, True)
    assert suite.rejudge(progress=False) == 4
    assert not suite.run(progress=False).agreement().stale
    Path("banned.txt").write_text("hello")
    assert suite.rejudge(progress=False) == 4
