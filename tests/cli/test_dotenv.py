"""Secrets in `.env` files are redacted, although they are never exported."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import evalkit as ek
from evalkit._utils import redaction

PASSWORD = "CANARY-dotenv-7"


@pytest.fixture(autouse=True)
def reset_secrets(isolated, monkeypatch):
    """Return a function that empties the registry of secrets, as in a new process."""

    def reset_registry():
        monkeypatch.setattr(redaction, "_secret_registry", type(redaction._secret_registry)())

    reset_registry()
    return reset_registry


def run_echo(text):
    suite = ek.Suite([{"input": "a"}], lambda input: text, ek.regex("."))
    return suite.run(id="echo").record.trials[0].output


@pytest.mark.parametrize(
    "dotenv_path", [".env", "a/.env.production", "a/evals/.env.local", "app/.env", "work/.env"]
)
def test_secret_reaches_no_file_and_no_output(evalkit, monkeypatch, reset_secrets, dotenv_path):
    root = Path.cwd()
    subprocess.run(["git", "init", "-q"], check=True)
    for directory in ("a/evals", "app", "work"):
        Path(directory).mkdir(parents=True)
    Path(dotenv_path).write_text(f'export DB_PASSWORD="{PASSWORD}"  # production\n')
    script = f"print(open({str(root / dotenv_path)!r}).read().split(chr(34))[1], 'is wrong')"
    suite = {
        "cases": [{"input": "a", "expected": "b"}],
        "task": {"command": [sys.executable, "-c", script], "cwd": "../../app"},
        "scorers": ["exact"],
    }
    Path("a/evals/suite.yaml").write_text(json.dumps(suite))
    monkeypatch.chdir("work")
    output = evalkit("accept", "../a/evals").output
    reset_secrets()
    flags = ["--min-pass-rate", 1, "--junit", "junit.xml", "--markdown", "comment.md"]
    output += evalkit("check", "../a/evals", *flags).output

    assert "[redacted] is wrong" in (root / "a/evals/evals.baseline.jsonl").read_text()
    assert PASSWORD not in output and "DB_PASSWORD" not in os.environ
    files = [path for path in root.rglob("*") if path.is_file()]
    assert [path for path in files if PASSWORD.encode() in path.read_bytes()] == [
        root / dotenv_path
    ]


@pytest.mark.parametrize(
    "content",
    [
        f"DATABASE_URL=postgres://app:{PASSWORD}@db.test/app".encode(),
        b"PREFIX=CANARY\nDB_PASSWORD=${PREFIX}-dotenv-7",
        f"DB_PASSWORD={PASSWORD}\nDB_PASSWORD=replaced-9".encode(),
        f"\ufeffDB_PASSWORD={PASSWORD}\r\n".encode(),
        b"not a variable \xff\nEMPTY\nDB_PASSWORD=" + PASSWORD.encode(),
    ],
    ids=["url", "interpolated", "repeated", "byte-order-mark", "invalid-line"],
)
def test_dotenv_syntax_is_parsed_without_warnings(content, caplog):
    Path(".env").write_bytes(content)
    assert run_echo(f"it is {PASSWORD}") == "it is [redacted]"
    assert not caplog.records


def test_placeholders_and_settings_are_not_redacted():
    for name in (".env.example", ".env.local.sample", ".env.template"):
        Path(name).write_text("API_KEY=your-api-key")
    Path(".env").write_text("APP_NAME=Support-Desk-2\nDB_PASSWORD=postgres")
    text = "Support-Desk-2 needs your-api-key for postgres"
    assert run_echo(text) == text


def test_stored_output_is_redacted_when_it_is_displayed(evalkit):
    suite = ek.Suite([{"input": PASSWORD}], lambda input: "a", ek.regex("a"))
    suite.run(id="before")
    suite.variant("broken", task=lambda input: "b").run(id="after")
    assert PASSWORD in evalkit("compare", "before", "after").stdout
    Path(".env").write_text(f"DB_PASSWORD={PASSWORD}")
    assert PASSWORD not in evalkit("compare", "before", "after").stdout


def test_dotenv_is_not_imported_without_a_dotenv_file():
    Path(".env").mkdir()  # a virtual environment
    script = (
        "import sys, evalkit as ek\n"
        "ek.Suite([{'input': 'a'}], lambda input: input, ek.regex('a')).run()\n"
        "assert 'dotenv' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
