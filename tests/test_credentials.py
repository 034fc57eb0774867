"""Credentials are redacted from files and terminal output, and other text is not."""

import base64
import gzip
import html
import json
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit._utils import redaction
from evalkit._utils.redaction import redact_text, register_secrets
from evalkit.storage.versioned_format import encode_json_lines

# All credentials are fake. They are concatenated at run time so secret scanners do not flag them.
FAKE_KEY_BODY = "CANARY7" + "a1B2c3D4e5" * 4
SPECIAL_CHARACTER_SECRET = "CANARY p@ss/w'o\"r\\d&é+9"
SECRET_VARIABLE_NAMES = [
    "OPENAI_API_KEY_PROD",
    "DB_PASS",
    "MYSQL_PWD",
    "PGPASSWORD",
    "SECRET_KEY_BASE",
]
SECRET_VARIABLE_NAMES += [
    "GH_TOKEN_2",
    "smtp_passwd",
    "SIGNING_PASSPHRASE",
    "AWS_SECRET_ACCESS_KEY",
]


def format_parameter_id(value):
    """Return a pytest parameter id that does not contain `value`.

    pytest exports the test id as PYTEST_CURRENT_TEST, and the redactor would register a URL
    password in that variable as a secret.
    """
    return f"{len(value)}-characters"


@pytest.fixture(autouse=True)
def empty_secret_registry(monkeypatch):
    monkeypatch.setattr(redaction, "_secret_registry", type(redaction._secret_registry)())


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        *[(name, "CANARY-value", "CANARY-value") for name in SECRET_VARIABLE_NAMES],
        ("DB_PASS", "canar1", "canar1"),
        ("DB_PASS", "canaryhorsebattery", "canaryhorsebattery"),
        ("AZURE_KEY_EAST", FAKE_KEY_BODY, FAKE_KEY_BODY),
        ("OPENAI_API_KEYS", f"{FAKE_KEY_BODY}x,y{FAKE_KEY_BODY}", f"y{FAKE_KEY_BODY}"),
        ("DATABASE_URL", "postgres://app:CANARY%40x1@db.test/app", "CANARY@x1"),
        ("REDIS_URL", "redis://:CANARY/x@1@db.test", "CANARY/x@1"),
        ("SENTRY_DSN", f"https://{FAKE_KEY_BODY}@errors.test/1", FAKE_KEY_BODY),
        (
            "ANTHROPIC_CUSTOM_HEADERS",
            f"x-team: evals\nx-gateway-key: {FAKE_KEY_BODY}",
            FAKE_KEY_BODY,
        ),
        ("CONNECTION", "Server=db;Password=CANARY-x1;User=app", "CANARY-x1"),
    ],
    ids=format_parameter_id,
)
def test_a_secret_variable_is_detected_by_its_name_or_value(monkeypatch, name, value, secret):
    monkeypatch.setenv(name, value)
    assert redact_text(f"Refused {secret}.") == "Refused [redacted]."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DB_PASSWORD", "postgres"),
        ("SORT_KEY", "created_at"),
        ("TOKENIZERS_PARALLELISM", "Disabled"),
        ("MAX_TOKENS", "10000000"),
        ("TOKEN_URL", "https://login.test/v2"),
        ("API_KEY_HEADER", "X-Api-Key"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/app/account.json"),
        ("PROXY_BYPASS", "internal.test"),
        ("OLDPWD", "/home/app/project"),
        ("SSH_AUTH_SOCK", "/tmp/ssh-a1b2c3d4e5/agent"),
        ("PASS_RATE", "0.950000"),
    ],
)
def test_an_ordinary_variable_is_not_redacted(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert redact_text(f"It is {value}.") == f"It is {value}."


@pytest.mark.parametrize(
    "text",
    [
        *(
            prefix + FAKE_KEY_BODY
            for prefix in ["sk-", "sk-proj-", "sk-or-v1-", "sk_live_", "ghp_", "github_pat_"]
        ),
        *(
            prefix + FAKE_KEY_BODY
            for prefix in ["hf_", "gsk_", "xai-", "glpat-", "xoxb-1", "AIza", "keysk-proj-"]
        ),
        "AKIA" + "CANARY0123456789",
        f"eyJ{FAKE_KEY_BODY}.eyJ{FAKE_KEY_BODY}.{FAKE_KEY_BODY}",
        f"Authorization: Bearer {FAKE_KEY_BODY}",
        f"?key%3Dsk-{FAKE_KEY_BODY}",
        f"https://hooks.slack.com/services/T0/B0/{FAKE_KEY_BODY}",
        f"npm_{FAKE_KEY_BODY}",
        f"{{'Authorization': 'Basic {FAKE_KEY_BODY}=='}}",
        f"404 for url: https://api.test/v1?q=a&api_key={FAKE_KEY_BODY}",
        f"AccountName=a;AccountKey={FAKE_KEY_BODY}==;",
        "Server=db;Password=CANARY-12;User=app",
        "mysql://root:CANARY@db.test/app",
        "-----BEGIN {0}-----\n{1}\n{1}\nCANARY==\n-----END {0}-----".format(
            "PRIVATE KEY", FAKE_KEY_BODY
        ),
    ],
    ids=format_parameter_id,
)
def test_a_credential_is_detected_by_its_pattern(text):
    assert "CANARY" not in redact_text(text) + redact_text(repr(f"a\n{text}"))
    assert json.loads(encode_json_lines({"text": f"a\n{text}"})) == {
        "text": redact_text(f"a\n{text}")
    }


@pytest.mark.parametrize(
    "text",
    [
        "the task-ant-colony and risk-proj-planning-for-2026",
        "pip install sk-learn-compatible-estimators-v2",
        "hf_hub_download, ghost_writer and a Bearer token",
        "postgres://user:password@localhost or postgres://user:${PASSWORD}@db",
        "https://example.test:8443/@team, http://localhost:80?to=a@example.test",
        "Basic internationalisation, /items?key=created_at_descending&api_key=YOUR_API_KEY_HERE",
        "commit 0123456789abcdef0123456789abcdef01234567",
    ],
    ids=format_parameter_id,
)
def test_ordinary_text_is_not_redacted(text):
    assert redact_text(text) == text


def encode_basic_auth(user, password):
    return base64.b64encode(f"{user}:{password}".encode()).decode()


ENCODERS = [str, repr, ascii, json.dumps, quote, quote_plus, html.escape]


@pytest.mark.parametrize("inner_encoder", [*ENCODERS, lambda text: repr(text.encode())])
def test_a_secret_is_redacted_when_escaped_or_encoded(inner_encoder):
    register_secrets(SPECIAL_CHARACTER_SECRET)
    assert "CANARY" not in redact_text(inner_encoder(SPECIAL_CHARACTER_SECRET))
    for outer_encoder in (repr, json.dumps):
        assert "CANARY" not in redact_text(outer_encoder(inner_encoder(SPECIAL_CHARACTER_SECRET)))
    assert "CANARY" not in redact_text(quote(quote(SPECIAL_CHARACTER_SECRET)))


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_a_secret_is_redacted_in_base64(user):
    register_secrets(SPECIAL_CHARACTER_SECRET)
    assert (
        len(
            redact_text(encode_basic_auth(user, SPECIAL_CHARACTER_SECRET)).replace("[redacted]", "")
        )
        < 10
    )


def test_overlapping_secrets_are_fully_redacted():
    register_secrets("first-CANARY", "CANARY-second")
    assert redact_text("a first-CANARY-second b") == "a [redacted] b"


@given(
    st.text('n1"\\,: é', min_size=8, max_size=10).map(str.strip), st.text('n1"\\,\n', max_size=4)
)
def test_redacted_json_remains_valid_for_any_secret(secret, padding):
    redaction._secret_registry = type(redaction._secret_registry)()
    register_secrets(secret, "11111111", "n1n1n1n1")
    texts = [padding + secret + padding, "\n1n1n1n1", secret[1:], padding]
    stored = json.loads(encode_json_lines({"texts": texts, "tokens": 11111111}))
    assert stored == {"texts": [*map(redact_text, texts)], "tokens": 11111111}
    assert len(secret) < 8 or secret.isdigit() or secret not in stored["texts"][0]


def test_a_numeric_password_is_redacted_but_not_inside_a_longer_number(monkeypatch):
    monkeypatch.setenv("DB_PASS", "48151623")
    output = {"pin": 48151623, "order": "948151623"}
    [trial] = ek.Suite([{"input": "a"}], lambda: output, [ek.valid_json()]).run()
    assert json.loads(trial.output) == output | {"pin": "[redacted]"}


def test_an_id_containing_a_credential_gets_a_stable_unique_replacement():
    rows = [{"id": f"sk-proj-{FAKE_KEY_BODY}{index}", "input": "same"} for index in range(2)]
    ids = ek.load_cases(rows).id.tolist()
    assert ek.load_cases(rows[::-1]).id.tolist() == ids[::-1]
    assert (len(set(ids)), "CANARY" in str(ids)) == (2, False)


SECRET_ENVIRONMENT = {
    "DATABASE_URL": "postgres://app:CANARY%2Fdb9@db.test/app",
    "OPENAI_API_KEY_PROD": "CANARY-prod-1",
    "DB_PASS": SPECIAL_CHARACTER_SECRET,
}
APP_SOURCE = """
import os
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

def leak_secrets(input):
    api_key, late_token = Path(".env").read_text().split()
    os.environ["LATE_TOKEN"] = late_token
    url = os.environ["DATABASE_URL"]
    password = os.environ["DB_PASS"]
    url_password = unquote(urlsplit(url).password)
    secrets = [url, url_password, os.environ["OPENAI_API_KEY_PROD"], api_key, late_token]
    text = " ".join([*secrets, password, repr(password), quote(password)])
    if not os.environ.get("BROKEN"):
        return f"fine {text}"
    if input == "raise":
        raise KeyError(text)
    return {"said": text}
"""
SUITE_YAML = """
name: leaky
cases: cases.jsonl
task: {function: "app:leak_secrets"}
scorers: [{contains: fine}, {regex: "^fine"}]
gate: {max_errors: 1}
"""


def test_no_credential_reaches_any_file_or_the_terminal(evalkit, monkeypatch):
    ids = ["CANARY-prod-1", f"sk-proj-{FAKE_KEY_BODY}", "plain"]
    cases_jsonl = "".join(
        json.dumps({"id": name, "input": text, "category": "CANARY-prod-1"}) + "\n"
        for name, text in zip(
            ids, ["raise", f"my key is sk-proj-{FAKE_KEY_BODY}", "hi"], strict=True
        )
    )
    project_files = {"app.py": APP_SOURCE, "suite.yaml": SUITE_YAML, "cases.jsonl": cases_jsonl}
    project_files[".env"] = f"sk-proj-{FAKE_KEY_BODY}x CANARY-late-1"
    for name, text in project_files.items():
        Path(name).write_text(text)
    terminal_outputs = []

    def run_cli(*arguments, **variables):
        """Return the exit code of a CLI call that starts, like a new process, with no secrets."""
        monkeypatch.setattr(redaction, "_secret_registry", type(redaction._secret_registry)())
        monkeypatch.setenv("LATE_TOKEN", "")
        monkeypatch.delenv("LATE_TOKEN")
        for name, value in (SECRET_ENVIRONMENT | variables).items():
            monkeypatch.setenv(name, value)
        result = evalkit(*arguments)
        terminal_outputs.append(result.output)
        return result.exit_code

    assert run_cli("accept", ".") == 0, terminal_outputs
    assert run_cli("check", ".", "--id", "same") == 0, terminal_outputs
    assert run_cli("graduate", ".", "--min-runs", "1", "--min-versions", "1") == 0, terminal_outputs
    report_options = ["--report", "out", "--markdown", "out/comment.md", "--junit", "out/junit.xml"]
    assert run_cli("check", ".", "--id", "broken", *report_options, BROKEN="1") == 1, (
        terminal_outputs
    )
    assert run_cli("export", "broken", "out/run.csv") == 0, terminal_outputs
    assert run_cli("add", ".", "--input", f"new CANARY-prod-1 {SPECIAL_CHARACTER_SECRET}") == 0, (
        terminal_outputs
    )
    ek.label(ek.load_run("same"), "contains").session.answer(
        True, {}, f"saw sk-proj-{FAKE_KEY_BODY}"
    )

    generated_paths = [
        path for path in Path().rglob("*") if path.is_file() and path.name not in project_files
    ]
    file_suffixes = {
        "baseline.jsonl",
        "labels.jsonl",
        "sqlite",
        "md",
        "xml",
        "html",
        "ipynb",
        "csv",
    }
    assert file_suffixes <= {
        suffix for suffix in file_suffixes for path in generated_paths if path.name.endswith(suffix)
    }
    for path in generated_paths:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert b"CANARY" not in data, path
    assert "CANARY" not in "".join(terminal_outputs)
    *original_cases, added_case = map(json.loads, Path("cases.jsonl").read_text().splitlines())
    must_pass_flags = [case.pop("must_pass", None) for case in original_cases]
    assert (original_cases, must_pass_flags[0]) == (
        [*map(json.loads, cases_jsonl.splitlines())],
        True,
    )
    assert added_case["input"] == "new [redacted] [redacted]"
