import json
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from provider import build_tool_use_reply

import evalkit as ek

CASES_CSV = "id,input,expected\na,hi,HI\nb,yo,YO\n"
SUITE_YAML = """\
cases: cases.csv
task:
  function: app:shout
scorers:
  - exact
"""


def write_suite(
    directory=".", suite=SUITE_YAML, app="def shout(input):\n    return input.upper()\n"
):
    Path(directory).mkdir(exist_ok=True)
    for name, text in {"suite.yaml": suite, "cases.csv": CASES_CSV, "app.py": app}.items():
        Path(directory, name).write_text(text)
    return Path(directory)


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        (
            SUITE_YAML.replace("scorers", "scorer"),
            "line 4: unknown key 'scorer'. Did you mean 'scorers'",
        ),
        (
            SUITE_YAML.replace("function", "funtion"),
            "line 3: unknown key 'funtion'. Did you mean 'function'",
        ),
        (
            SUITE_YAML.replace("exact", "exakt"),
            "line 5: There is no scorer 'exakt'. Did you mean 'exact'",
        ),
        (SUITE_YAML + "  - number: {tolerence: 1}", "line 6: unknown key 'tolerence'"),
        (SUITE_YAML + "  - number: lots", "line 6: tolerance: Input should be a valid number"),
        (SUITE_YAML + "gate:\n  max_drop: 0.1\n  min_pass_rate: 92", "line 8: .* write 0.92"),
        (SUITE_YAML + "gate:\n  min_mean_score: {exakt: 1}", "Did you mean 'exact'"),
        (SUITE_YAML + "repetitions: 0", "line 6: repetitions: .* greater than or equal to 1"),
        (SUITE_YAML + "cases: other.csv", "line 6: .*twice"),
        (
            SUITE_YAML.replace(":shout", ":shuot"),
            "line 2: app has no function 'shuot'. Did you mean 'shout'",
        ),
        (SUITE_YAML.replace("app:", "ap:"), "No module named 'ap'"),
        (SUITE_YAML.replace("shout", "shout\n  column: x"), "line 2: A task has exactly one of"),
        (
            SUITE_YAML.replace("shout", "shout\n  max_tokens: 5"),
            "line 4: `max_tokens` does not apply",
        ),
        (SUITE_YAML.replace("shout", "shout\n  system: Hi"), "no `prompt` parameter"),
        ("- a list", "expected keys such as"),
        ("", "expected keys such as"),
    ],
)
def test_config_errors_name_the_file_the_line_and_the_fix(suite, message):
    with pytest.raises(ek.EvalkitError, match=f"suite.yaml.*{message}"):
        ek.Suite.load(write_suite(suite=suite))


def test_an_error_in_the_users_module_names_its_line():
    with pytest.raises(ek.ConfigError, match=r"app.py, line 2. ZeroDivisionError"):
        ek.Suite.load(write_suite(app="import os\n1 / 0\n"))


def test_two_suites_keep_their_own_modules_and_an_edit_takes_effect():
    app = "from helper import WORD\ndef shout(input):\n    return WORD\n"
    suites = []
    for directory, word in [("one", "HI"), ("two", "YO"), ("two", "NO")]:
        (write_suite(directory, app=app) / "helper.py").write_text(f"WORD = {word!r}")
        suites.append(ek.Suite.load(directory))
    assert [suite.run().trials.output[0] for suite in suites] == ["HI", "YO", "NO"]
    assert [suite.name for suite in suites] == ["one", "two", "two"]


ALL_OPTIONS_YAML = """\
name: everything
cases:
  - {Question: hi, expected: 12, expected_n: 12}
columns: {input: question}
task:
  model: claude-sonnet-5-6
  system_file: prompt.md
  user: "Q: {{ input }}"
  max_tokens: 100
  schema: shape.json
  params: {stop_sequences: [END]}
  tools: ["app:look"]
  price: {input: 1, output: 2}
scorers:
  - fields: [n]
  - number: {tolerance: 0.5}
  - contains: "12"
  - excludes: [sorry, no]
  - regex: '\\d'
  - valid_json: {schema: shape.json}
  - tools_called: [look]
  - judge: {rubric: tone.yaml}
  - function: app:short
    name: brevity
repetitions: 1
vote: all
setup: app:prepare
timeout_s: 60
gate: {baseline: false, max_drop: null, min_mean_score: {tone: 2}}
"""
ALL_OPTIONS_APP = """
def prepare(): return 50
def look(fixture) -> str: return str(fixture)
def short(output, fixture): return len(str(output)) < fixture
"""


def test_suite_with_all_options_runs_and_matches_the_published_schema(provider, repository):
    directory = write_suite("deep", ALL_OPTIONS_YAML, ALL_OPTIONS_APP)
    (directory / "prompt.md").write_text("\ufeffBe brief.\r\n", encoding="utf-8", newline="")
    (directory / "shape.json").write_text(
        '{"type": "object", "properties": {"n": {"type": "integer"}}}'
    )
    (directory / "tone.yaml").write_text("rubric: Kind?\nscale: {1: no, 2: yes}")
    provider.set_replies(build_tool_use_reply("look"), {"n": 12}, {"explanation": "", "score": 2})
    check = ek.Suite.load(directory).check()
    assert check, check
    assert check.run.scores.scorer.tolist()[-2:] == ["tone", "brevity"]
    assert provider.requests[0]["system"] == "Be brief.\n"

    schema = json.loads((repository / "docs" / "suite.schema.json").read_text())
    example_paths = [path for path in repository.glob("datasets/*/*.yaml") if path.stem != "rubric"]
    for text in [
        ALL_OPTIONS_YAML.replace("no]", "nope]"),
        *(path.read_text() for path in example_paths),
    ]:
        jsonschema.validate(yaml.safe_load(text), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(SUITE_YAML.replace("exact", "exakt")), schema)


def test_command_task_runs_in_the_suite_directory():
    task = f"command: [{json.dumps(sys.executable)}, app.py]"
    app = "import json, sys\nprint(json.load(sys.stdin)['input'].upper())"
    suite = SUITE_YAML.replace("function: app:shout", task)
    assert ek.Suite.load(write_suite("deep", suite, app)).run().pass_rate == 1
