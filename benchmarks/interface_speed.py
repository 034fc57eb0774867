"""Time every command and DataFrame, and then each feature from both the CLI and Python.

Usage: python benchmarks/interface_speed.py [commands] [features]

The task and scorer take negligible time, so the times are evalkit's own. Commands are timed as
whole processes.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path

import evalkit as ek

CASE_COUNTS = (200, 20_000)
FEATURE_CASE_COUNTS = (1_000, 10_000)
SERVER_SCRIPT = Path(__file__).parent.resolve() / "peers" / "server.py"
ROUTER_SOURCE = """
async def route(input, prompt):
    label = input.split()[0]
    return label if f"{label}: ours" in prompt else "other"
"""
SUITE_YAML = """
name: timed
cases: cases.jsonl
task: {function: "router:route", system_file: prompt.md}
scorers: [exact]
"""
CLI_COMMANDS = [
    "run . --id good",
    "run . --id bad --prompt edited.md",
    "run . --dry-run",
    "accept .",
    "check .",
    "check . --prompt edited.md --markdown out.md --junit out.xml",
    "blame . --prompt edited.md",
    "mutate .",
    "report --out reports",
    "compare good bad",
    "runs",
    "export good out.csv",
    "export good out.xlsx",
    "export good out.parquet",
    "lint .",
    "graduate . --min-runs 2 --min-versions 1",
    "add . --input new --expected other",
    "prune --older-than 1",
]
PYTHON_EXPRESSIONS = [
    "ek.Suite.load('.').cases",
    "ek.load_run('good')",
    "run.trials",
    "run.scores",
    "run.summary(by='category')",
    "run.plot()",
    "run._repr_html_()",
    "ek.compare(run, bad).cases",
    "ek.list_runs()",
]
HELPDESK_SOURCE = """
import functools

async def answer(input, prompt):
    team, *words = input.split()
    team = team if f"{team}: ours" in prompt else "other"
    return {"team": team, "reply": f"Answer: {words[0]}. {input}", "sources": words[:10]}

async def chat(messages):
    return messages[-1]["content"]

@functools.cache
def get_client():
    import anthropic
    return anthropic.Anthropic()

def app(input):
    messages = [{"role": "user", "content": input}]
    reply = get_client().messages.create(model="claude-haiku-5-5", max_tokens=50, messages=messages)
    return reply.content[0].text
"""
ANSWER_TASK_YAML = '{function: "helpdesk:answer", system_file: prompt.md}'
FEATURE_SUITES = {  # name: (task, scorers)
    "parts": (
        ANSWER_TASK_YAML,
        "{exact: {field: team}}, {exact: {field: reply, extract: 'Answer: (\\w+)', column: word}}",
    ),
    "fields": (ANSWER_TASK_YAML, "{fields: [team, sources]}"),
    "retrieval": (ANSWER_TASK_YAML, "{retrieval: {field: sources, k: 5}}"),
    "chat": ('{function: "helpdesk:chat", conversation: true}', "{regex: '.'}"),
    "app": ('{function: "helpdesk:app"}', "{regex: '.'}"),
}
# (name, command, Python expression). The order matters: each uses the state that the last left.
FEATURES = [
    ("`field=` and `extract=`", "run parts.yaml", "(run := load('parts.yaml').run())"),
    ("classification", None, "run.classification('team')"),
    ("`fields`", "run fields.yaml", "load('fields.yaml').run()"),
    ("conversations of three turns", "run chat.yaml", "load('chat.yaml').run()"),
    ("an app's SDK calls", "run app.yaml", "load('app.yaml').run()"),
    ("the same, cached", "run app.yaml", "load('app.yaml').run()"),
    ("retrieval", "run retrieval.yaml", "load('retrieval.yaml').run()"),
    ("a first `accept` of it", "accept retrieval.yaml", "load('retrieval.yaml').accept()"),
    ("`check`", "check retrieval.yaml", "(check := load('retrieval.yaml').check())"),
    ("its report", "report", "check.report()"),
    ("`accept` after `check`", "accept retrieval.yaml", "load('retrieval.yaml').accept()"),
    (
        "`check --sample 400`",
        "check retrieval.yaml --sample 400",
        "load('retrieval.yaml').check(sample=400)",
    ),
]


def write_suite(case_count):
    """Write a suite and an edited prompt to the current directory, and return the cases."""
    rng = random.Random(case_count)
    labels = [f"topic{n}" for n in range(5)]
    words = ["".join(rng.choices("aeioubdklmnprst", k=6)) for _ in range(3000)]
    cases = [
        {"input": " ".join([label, *rng.choices(words, k=30)]), "expected_category": label}
        for label in rng.choices(labels, k=case_count)
    ]
    prompt = "".join(f"- {label}: ours\n" for label in labels)
    files = {
        "router.py": ROUTER_SOURCE,
        "suite.yaml": SUITE_YAML,
        "prompt.md": prompt,
        "edited.md": prompt.replace("topic0: ours", "topic0: theirs"),
        "cases.jsonl": "".join(json.dumps(case) + "\n" for case in cases),
    }
    for name, text in files.items():
        Path(name).write_text(text)
    return cases


def write_feature_suites(case_count):
    """Write each of `FEATURE_SUITES` to the current directory."""
    cases = []
    for case in write_suite(case_count):
        team, *words = case["input"].split()
        expected = {"expected_team": team, "word": words[0], "expected_sources": words[1:4]}
        cases.append({"input": case["input"], "category": team, **expected})
    Path("cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
    chats = (json.dumps({"turns": case["input"].split()[1:4]}) + "\n" for case in cases)
    Path("chats.jsonl").write_text("".join(chats))
    Path("helpdesk.py").write_text(HELPDESK_SOURCE)
    for name, (task, scorers) in FEATURE_SUITES.items():
        source = "chats.jsonl" if name == "chat" else "cases.jsonl"
        Path(f"{name}.yaml").write_text(f"cases: {source}\ntask: {task}\nscorers: [{scorers}]\n")


def measure_duration_s(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def run_command(command):
    """Run `evalkit COMMAND` in a new process. Exit if its exit code is over 1."""
    arguments = [sys.executable, "-m", "evalkit", *command.split()]
    process = subprocess.run(arguments, capture_output=True)
    if process.returncode > 1:
        sys.exit(process.stdout.decode() + process.stderr.decode())


@contextmanager
def enter_empty_project():
    """Change to a temporary directory that has its own store."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["EVALKIT_HOME"] = f"{directory}/.evalkit"
        yield


def measure_commands_and_expressions(case_count):
    """Return the seconds that each command takes, and each expression at best of two."""
    with enter_empty_project():
        write_suite(case_count)
        durations_s = {
            f"evalkit {command}": measure_duration_s(run_command, command)
            for command in CLI_COMMANDS
        }
        namespace = {"ek": ek, "run": ek.load_run("good"), "bad": ek.load_run("bad")}
        for code in PYTHON_EXPRESSIONS:
            durations_s[code] = min(measure_duration_s(eval, code, namespace) for _ in range(2))
        return durations_s


def measure_features_in_cli(case_count):
    """Return the seconds that each feature's command takes, or None if it has no command."""
    with enter_empty_project():
        write_feature_suites(case_count)
        return [command and measure_duration_s(run_command, command) for _, command, _ in FEATURES]


def measure_features_in_python(case_count):
    """Return the seconds that each feature's Python expression takes."""
    with enter_empty_project():
        write_feature_suites(case_count)
        namespace = {"load": ek.Suite.load}
        return [measure_duration_s(eval, code, namespace) for _, _, code in FEATURES]


def print_feature_table():
    with subprocess.Popen([sys.executable, SERVER_SCRIPT], stdout=subprocess.PIPE) as server:
        try:
            os.environ["ANTHROPIC_BASE_URL"] = f"http://127.0.0.1:{int(server.stdout.readline())}"
            os.environ["ANTHROPIC_API_KEY"] = "loopback-only"
            measure_features_in_python(20)  # a warm-up, so that no measurement includes an import
            columns = [
                measure(case_count)
                for measure in (measure_features_in_cli, measure_features_in_python)
                for case_count in FEATURE_CASE_COUNTS
            ]
        finally:
            server.terminate()
    print("| seconds | CLI, 1,000 cases | 10,000 | Python, 1,000 | 10,000 |\n|---|--:|--:|--:|--:|")
    for (name, _, _), *durations_s in zip(FEATURES, *columns, strict=True):
        cells = [f"{duration_s:.2f}" if duration_s else "" for duration_s in durations_s]
        print(f"| {name} | {' | '.join(cells)} |")


def print_command_table():
    small, large = map(measure_commands_and_expressions, CASE_COUNTS)
    print("| | 200 cases, s | 20,000 cases, s | ratio |\n|---|--:|--:|--:|")
    for name in small:
        ratio = large[name] / small[name]
        print(f"| `{name}` | {small[name]:.3f} | {large[name]:.3f} | {ratio:.0f} |")


if __name__ == "__main__":
    tables = {"commands": print_command_table, "features": print_feature_table}
    for table_name in sys.argv[1:] or tables:
        tables[table_name]()
