import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from provider import FAKE_API_KEY, MockError, get_system_text, get_user_text

import evalkit as ek

SUMMARY_KEYS = {
    "run_id",
    "trials",
    "cases",
    "passed",
    "failed",
    "errors",
    "pass_rate",
    "cost_usd",
    "spent_usd",
}
CLAUDE_TASK = "task: {model: claude-haiku-5-5, system_file: prompt.md}"

APP_HANGING_ON_FOURTH_CASE = """
import time
def echo(input):
    if input == "q3":
        print("hanging", flush=True)
        time.sleep(600)
    return input
"""


def write_suite(task=CLAUDE_TASK, case_count=10, extra_yaml=""):
    rows = "".join(f"c{n},q{n},q{n},{'xy'[n % 2]}\n" for n in range(case_count))
    Path("cases.csv").write_text(f"id,input,expected,category\n{rows}")
    Path("prompt.md").write_text("Repeat the text.\nBe brief.\n")
    Path("suite.yaml").write_text(
        f"name: s\ncases: cases.csv\n{task}\nscorers: [exact]\n{extra_yaml}"
    )


def echo_if_prompted(body):
    return get_user_text(body) if "Repeat" in get_system_text(body) else "What?"


def commit_all():
    git_command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git_command, *command], check=True)


def start_cli_process(*arguments, **options):
    command = [sys.executable, "-m", "evalkit", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def test_json_is_one_line_and_nothing_else_reaches_stdout(evalkit):
    write_suite("task: {function: 'app:echo'}")
    Path("app.py").write_text(
        "print('loading')\ndef echo(input):\n    print(input)\n    return input"
    )
    for command in ("run", "accept", "check"):
        result = evalkit(command, ".", "--json")
        assert result.exit_code == 0
        assert json.loads(result.stdout).keys() >= SUMMARY_KEYS
    assert json.loads(result.stdout).keys() >= {"verdict", "reasons", "regressed_categories"}


def test_run_applies_no_gate_and_reports_errors_and_retries(evalkit, provider):
    write_suite()
    provider.set_replies(MockError(529), MockError(400, "[bold]too long\x1b[2J"), "wrong")
    result = evalkit("run", ".", "--only", "category=x,y", "--only", "c0,c1", "--concurrency", "1")
    assert result.exit_code == 0
    assert "1 request retried" in result.stdout
    assert "[bold]too long\\x1b[2J" in result.stdout


@pytest.mark.parametrize("command", [["run"], ["accept"], ["check", "--no-baseline"]])
def test_missing_credentials_exit_2_and_name_the_variable(evalkit, command):
    write_suite()
    result = evalkit(*command, ".")
    assert result.exit_code == 2
    assert "Set ANTHROPIC_API_KEY" in result.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--no-baseline", "--only", "category=z"], "Choose from: x, y"),
        (["--no-baseline", "--scorers", "exakt"], "Did you mean 'exact'"),
        (["--no-baseline", "--min-mean-score", "exakt=1"], "Did you mean 'exact'"),
        (["--no-baseline", "--min-pass-rate", "92"], "write 0.92"),
        (["--no-baseline", "--prompt", "nowhere.md"], "nowhere.md"),
        (["--no-baseline", "--report", "out", "-p", "max_cases"], "NAME=VALUE"),
        (["--no-baseline", "--report", "out", "-p", "max_case=1"], "max_cases"),
        (["--no-baseline", "--report", "out", "--template", "no.ipynb"], "no.ipynb"),
        ([], "no baseline"),
    ],
)
def test_misconfigured_check_exits_2_before_any_model_call(evalkit, provider, flags, message):
    write_suite()
    result = evalkit("check", ".", *flags)
    assert (result.exit_code, provider.requests) == (2, [])
    assert message in result.output


def test_rejected_api_key_makes_the_check_invalid_and_is_never_printed(
    evalkit, provider, monkeypatch
):
    write_suite(case_count=200)
    monkeypatch.setenv("ANTHROPIC_API_KEY", FAKE_API_KEY + "-revoked")
    result = evalkit("check", ".", "--no-baseline")
    assert result.exit_code == 2
    assert "401" in result.output
    assert "CANARY" not in result.output


def test_check_reports_every_suite_and_exits_with_the_highest_code(evalkit, provider):
    write_suite()
    result = evalkit("check", "missing.yaml", ".", "--no-baseline", "--json")
    assert [json.loads(line)["verdict"] for line in result.stdout.splitlines()] == [
        "invalid",
        "pass",
    ]
    assert result.exit_code == 2


def test_accepting_a_regression_requires_a_reason_that_check_base_prints(evalkit, provider):
    write_suite()
    provider.reply_handler = echo_if_prompted
    assert evalkit("accept", ".").exit_code == 0
    commit_all()
    Path("prompt.md").write_text("Ignore the text.\nBe brief.\n")
    assert evalkit("check", ".").exit_code == 1
    assert evalkit("accept", ".").exit_code == 2
    assert evalkit("accept", ".", "--reason", "Legal asked for it").exit_code == 0
    result = evalkit("check", ".", "--base", "HEAD")
    assert result.exit_code == 0
    assert "Legal asked for it" in result.stdout


def test_accept_reruns_only_the_edited_case_and_a_removed_case_makes_the_baseline_stale(
    evalkit, provider
):
    write_suite()
    evalkit("accept", ".")
    cases_path = Path("cases.csv")
    cases_path.write_text(cases_path.read_text().replace("q3,q3", "q3,other"))
    assert "c3" in evalkit("check", ".").output
    assert evalkit("accept", ".").exit_code == 0
    assert json.loads(evalkit("accept", ".", "--json").stdout)["trials"] == 0
    assert len(provider.requests) == 50 + 5
    cases_path.write_text(cases_path.read_text().replace("c9,q9,q9,y\n", ""))
    result = evalkit("check", ".")
    assert result.exit_code == 2
    assert "c9" in result.output
    assert "evalkit accept" in result.output


def test_only_and_scorers_compare_on_that_subset(evalkit, provider):
    write_suite()
    suite_path = Path("suite.yaml")
    suite_path.write_text(suite_path.read_text().replace("[exact]", "[exact, regex: q]"))
    evalkit("accept", ".")
    subset_flags = ("--scorers", "exact", "--only", "category=x", "--json")
    result = json.loads(evalkit("check", ".", *subset_flags).stdout)
    assert (result["verdict"], result["cases"]) == ("pass", 5)
    assert "it skipped 5 of 10 cases and scorer regex was skipped on 5 cases" in result["headline"]


@pytest.mark.parametrize(
    ("edit", "exit_code"),
    [
        (("LIMIT = 5", "LIMIT = 6"), 2),
        (("len(text)", "len(text.strip())"), 2),
        (("< LIMIT", "<= LIMIT"), 2),
        (("def short(output):", "\n\n# Why.\ndef short(output):\n    'A docstring.'"), 0),
    ],
)
def test_scorer_code_changes_make_the_baseline_stale_but_comments_do_not(evalkit, edit, exit_code):
    write_suite("task: {column: input}")
    suite_path = Path("suite.yaml")
    suite_path.write_text(suite_path.read_text().replace("[exact]", "[function: 'app:short']"))
    source = "LIMIT = 5\ndef size(text):\n    return len(text)\n"
    source += "def short(output):\n    return size(output) < LIMIT"
    Path("app.py").write_text(source)
    evalkit("accept", ".")
    Path("app.py").write_text(source.replace(*edit))
    assert evalkit("check", ".").exit_code == exit_code


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_exits_130_and_keeps_the_finished_trials(signal_number):
    write_suite("task: {function: 'app:echo'}")
    Path("app.py").write_text(APP_HANGING_ON_FOURTH_CASE)
    # Restore the default handler: children of a background test runner inherit SIG_IGN for SIGINT.
    popen_options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with start_cli_process(
        "accept", ".", "--id=r", "--concurrency=1", "--repetitions=1", **popen_options
    ) as child:
        child.stderr.readline()
        child.send_signal(signal_number)
        assert child.wait(60) == 130
        assert b"--resume r\n" in child.stderr.read()
    run = ek.load_run("r")
    assert (len(run.trials), run.complete) == (3, False)
    assert not Path("s.baseline.jsonl").exists()


def test_an_emoji_does_not_crash_a_cp1252_terminal():
    write_suite("task: {column: input}")
    Path("cases.csv").write_text("input,expected,category\na,a,🙂\nb,b,é\n", encoding="utf-8")
    with start_cli_process("run", ".", env=os.environ | {"PYTHONIOENCODING": "cp1252"}) as child:
        assert "é" in child.communicate()[0].decode("cp1252")
    assert child.returncode == 0


def test_help_and_a_cached_run_load_no_heavy_library(provider):
    write_suite()
    ek.Suite.load(".").run()
    for arguments in (["--help"], ["run", "."]):
        with start_cli_process(
            *arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        ) as child:
            imported_modules = {
                line.split()[-1] for line in child.communicate()[1].decode().splitlines()
            }
        assert "click" in imported_modules
        assert not imported_modules & {"anthropic", "pandas", "numpy", "plotly", "genai_prices"}


def test_runs_compare_export_and_dry_run(evalkit, provider):
    write_suite()
    provider.reply_handler = echo_if_prompted
    Path("worse.md").write_text("Ignore it.")
    assert "10 model calls" in evalkit("run", ".", "--dry-run").stdout
    assert not provider.requests
    evalkit("run", ".", "--id", "first")
    evalkit("run", ".", "--id", "second", "--prompt", "worse.md", "--model", "claude-sonnet-5-6")
    assert "worse on claude-sonnet-5-6" in evalkit("runs").stdout
    assert "-100.0" in evalkit("compare", "first", "second").stdout
    comparison = json.loads(evalkit("compare", "first", "second", "--json").stdout)
    [after] = comparison["after"]
    assert (comparison["before"]["run_id"], after["variant"]["run_id"]) == ("first", "second")
    assert after["overall"]["difference"] == -1
    assert evalkit("export", "first", "out.csv").exit_code == 0
    assert len(Path("out.csv").read_text().splitlines()) == 11


def test_mutate_prints_its_cost_estimate_first_and_respects_the_budget(evalkit, provider):
    write_suite()
    provider.reply_handler = echo_if_prompted
    evalkit("accept", ".")
    result = evalkit("mutate", ".")
    assert "at about $" in result.output.splitlines()[0]
    assert result.stdout.splitlines()[-1].split() == ["2", "Be", "brief."]
    request_count = len(provider.requests)
    assert evalkit("mutate", ".", "--budget-usd", "0.0001").exit_code == 2
    assert len(provider.requests) - request_count < 15


def test_graduate_marks_cases_that_always_passed_as_must_pass(evalkit, provider):
    write_suite(case_count=2)
    provider.reply_handler = lambda body: "q0"
    for version in range(5):
        assert "No unmarked case" in evalkit("graduate", ".").stdout
        Path("prompt.md").write_text(f"Version {version}.")
        evalkit("run", ".")
    evalkit("graduate", ".")
    assert ek.load_cases("cases.csv").must_pass.fillna(False).tolist() == [True, False]


def test_add_lint_and_sample(evalkit):
    write_suite()
    original_text = Path("cases.csv").read_text()
    assert evalkit("add", ".", "--input", "unchecked").exit_code == 2
    assert "duplicate of c1" in evalkit("add", ".", "--input", "q1", "--expected", "a").stdout
    assert Path("cases.csv").read_text() == original_text
    Path("feedback.csv").write_text("input,expected,feedback\nnew,a,down\nfine,b,up\n")
    assert "Added 1 case" in evalkit("add", ".", "feedback.csv").stdout
    assert Path("cases.csv").read_text().startswith(original_text)
    assert [evalkit("lint", ".", *flags).exit_code for flags in ([], ["--strict"])] == [0, 1]
    evalkit("sample", "cases.csv", "few.jsonl", "--size", "3")
    assert len(ek.load_cases("few.jsonl")) == 3


def test_check_with_only_numeric_scores_requires_a_baseline_or_a_rule(evalkit):
    write_suite("task: {column: category}")
    suite_path = Path("suite.yaml")
    suite_path.write_text(suite_path.read_text().replace("[exact]", "[function: 'app:match']"))
    Path("app.py").write_text("def match(output, expected):\n    return float(output == expected)")
    assert "the pass rate says nothing" in evalkit("accept", ".").stdout
    assert evalkit("check", ".").exit_code == 0
    assert evalkit("check", ".", "--no-baseline").exit_code == 2
    assert evalkit("check", ".", "--min-mean-score", "0.5").exit_code == 1
    assert evalkit("check", ".", "--min-mean-score", "0").exit_code == 0


def test_base_comparison_finds_the_baseline_of_a_renamed_suite(evalkit, provider):
    write_suite()
    provider.reply_handler = echo_if_prompted
    evalkit("accept", ".")
    commit_all()
    Path("prompt.md").write_text("Ignore the text.")
    Path("suite.yaml").write_text(Path("suite.yaml").read_text().replace("name: s", "name: t"))
    Path("s.baseline.jsonl").unlink()
    assert evalkit("accept", ".").exit_code == 2
    evalkit("accept", ".", "--reason", "A new start.")
    assert "from 100.0% of 10 cases to 0.0%" in evalkit("check", ".", "--base", "HEAD").stdout


def test_no_judges_skips_judges_unless_they_are_the_only_scorers(evalkit, provider):
    provider.set_replies({"explanation": "", "verdict": "pass"})
    for scorers, request_count in [("[exact, judge: Kind.]", 0), ("[judge: Kind.]", 10)]:
        write_suite("task: {column: input}")
        Path("suite.yaml").write_text(Path("suite.yaml").read_text().replace("[exact]", scorers))
        result = evalkit("check", ".", "--no-judges", "--no-baseline")
        assert (result.exit_code, len(provider.requests)) == (0, request_count)
        assert "no rule limits how many cases fail" in result.stdout


def test_labels_round_trip_through_a_spreadsheet(evalkit, examples):
    suite_directory = examples / "support-replies"
    evalkit("run", suite_directory, "--id", "r")
    assert "20 outputs" in evalkit("label", "r", "--export", "sheet.xlsx").stdout
    assert (
        "80 labels"
        in evalkit("label", "r", "--import", suite_directory / "sample-labels.csv").stdout
    )
    assert json.loads(evalkit("agreement", "r", "--json").stdout)["agreement"] == 65 / 80
    assert "the pass rate is 66." in evalkit("agreement", "r").stdout

    suite_path = suite_directory / "suite.yaml"
    suite_path.write_text(suite_path.read_text() + "    name: renamed\n")
    evalkit("run", suite_directory, "--id", "later")
    assert "Labels for quality are left out" in evalkit("agreement", "later").output
