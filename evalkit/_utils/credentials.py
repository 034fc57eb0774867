"""Detection of credentials, by the name of a variable or by their own format."""

import base64
import functools
import html
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

# Patterns are strings, so that none is compiled at import. These match variable names.
_SECRET_WORD = (
    r"API_?KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|WEBHOOK_URL"
    r"|(?<![A-Z])(?:PASS|CREDENTIALS?|WEBHOOK|(?:SECRET|PRIVATE|ACCESS)_KEY|API_?KEYS)|_PWD?"
)
_SECRET_SUFFIX = rf"(?:{_SECRET_WORD})$|BEARER_TOKEN"
_SECRET_INFIX = rf"(?:{_SECRET_WORD})[_\d]"  # as in OPENAI_API_KEY_PROD
_AMBIGUOUS_WORD = r"KEY$|(?<![A-Z])(?:KEYS?|AUTH|AUTHORIZATION|PAT|TOKENS)(?![A-Z])"
# A variable such as TOKEN_URL or API_KEY_HEADER describes a credential, and does not hold one.
_METADATA_SUFFIX = (
    r"_(?:FILE|PATH|DIR|UR[IL]|ENDPOINT|HOST|SOCK|NAME|ID|ARN|ENV|VAR|HEADER|FIELD|TYPE|MODE|MODEL"
    r"|PREFIX|REGION|DOMAIN|ISSUER|AUDIENCE|SCOPES?|ALGORITHM|ENCODING|PROVIDER|BACKEND|VERSION"
    r"|LIMIT|BUDGET|COUNT|RATE|LENGTH|TTL|TIMEOUT|EXPIRY|SECONDS|MS|AT|SUBJECT|MESSAGE|EMAIL)$"
)

# These match variable values.
_PLAIN_WORD = r"[a-z]{1,12}"
_FILE_PATH = r"(?:/|~/|\./|[A-Z]:\\).*\.[a-z]{2,5}"
_CREDENTIAL_IN_URL = (
    r"://(?:[^\s:/@]*:(?!\d+[/?]|\$\{|<)(\S+?)(?=@[^\s@,]*(?![^\s,]))|([^\s:/@]{16,}))@"
)
_CREDENTIAL_IN_SETTING = (
    r"""(?i)(?:password|pwd|secret|token|(?:api|access|account)[_-]?key|\bsig)"""
    r"""(?:=|": ?")([^\s;&"]+)"""
)
_CREDENTIAL_IN_HEADER = r"(?i)(?:key|token|auth\w*)[:=] ?(?:Bearer |Basic )?([^\s,]+)"

# These are parts of the detectors' patterns.
_RANDOM_LOOKAHEAD = r"(?=[\w-]{0,80}?\d)(?=[\w-]{0,80}?[A-Za-z0-9]{12})"
_PLACEHOLDER_PASSWORD = (
    r"(?i:(?:your|my)?[_-]?(?:password|passwd|pass|pwd|secret|token)|x+|[*.]+|[$%]\w+)@"
)

_MIN_BASE64_LENGTH = 10

# A file such as `.env.example` holds placeholders, which also occur in ordinary text.
_DOTENV_EXAMPLE_SUFFIX = r"(?i)[._-](?:example|sample|template|tmpl|tpl|dist|schema)s?\b"


def find_dotenv_files(directory: Path) -> Iterator[Path]:
    """Yield the `.env` and `.env.*` files that an app in `directory` may load, except examples.

    Inside a git repository, this includes the ancestors of `directory` up to the repository's root.
    """
    ancestors = [directory, *directory.parents]
    with suppress(OSError):  # the app cannot load a file from an inaccessible directory either
        root_index = next((i for i, path in enumerate(ancestors) if (path / ".git").exists()), 0)
        for ancestor in ancestors[: root_index + 1]:
            for path in (ancestor / ".env", *ancestor.glob(".env.*")):
                # `.env` can also be a virtual environment, or a named pipe that would block.
                if path.is_file() and not re.search(_DOTENV_EXAMPLE_SUFFIX, path.name):
                    yield path


def read_dotenv_variables(path: Path) -> list[tuple[str, str]]:
    """Return the names and values in a `.env` file, or an empty list if it cannot be read.

    Loaders differ in whether they expand `${NAME}`, so each value is listed in both forms.
    """
    from dotenv import dotenv_values
    from dotenv.parser import parse_stream

    try:
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError:
        return []
    # Invalid lines are dropped first, because `dotenv_values` would log a warning for each.
    bindings = [binding for binding in parse_stream(io.StringIO(text)) if binding.key]
    valid_text = "".join(binding.original.string for binding in bindings)
    variables = [(binding.key, binding.value) for binding in bindings]
    variables += dotenv_values(stream=io.StringIO(valid_text)).items()
    return [(name, value.strip()) for name, value in variables if name and value]


def extract_env_secrets(name: str, value: str) -> Iterator[str]:
    """Return the credentials in an environment variable.

    A credential is the whole value, or is embedded in a URL, a setting or a list of headers.
    """
    embedded = re.findall(_CREDENTIAL_IN_SETTING, value)
    embedded += [password or token for password, token in re.findall(_CREDENTIAL_IN_URL, value)]
    if name.upper().endswith("HEADERS"):
        embedded += filter(_is_random_token, re.findall(_CREDENTIAL_IN_HEADER, value))
    secrets = [*embedded, *map(unquote, embedded)]
    if _is_secret_variable(name.upper(), value):
        secrets += [value, value.strip("\"'"), value.removeprefix("Bearer ")]
        secrets += filter(_is_random_token, value.split(","))
    # A plain word, as in PASSWORD=postgres, also occurs in legitimate outputs.
    return (secret for secret in secrets if not re.fullmatch(_PLAIN_WORD, secret))


def _is_secret_variable(name: str, value: str) -> bool:
    """Return whether the whole value of the variable with the uppercase `name` is a credential."""
    if re.fullmatch(_FILE_PATH, value):
        return False
    if re.search(_SECRET_SUFFIX, name):
        return True
    if re.search(_METADATA_SUFFIX, name):
        return False
    if re.search(_SECRET_INFIX, name):
        return " " not in value
    return bool(re.search(_AMBIGUOUS_WORD, name)) and _is_random_token(value)


def _is_random_token(text: str) -> bool:
    """Return whether `text` starts with 16 non-space characters, and has a digit and a letter."""
    return bool(re.match(r"(?=.*\d)(?=.*[A-Za-z])\S{16,}", text))


class SecretDetector(NamedTuple):
    """A pattern that finds one type of credential.

    Attributes:
        substring: Literal text in every match. The pattern runs only on texts that contain it.
        pattern: A regular expression. The credential is its group `secret`, or the whole match.
    """

    substring: str
    pattern: str


def _build_key_detector(prefix: str, body_pattern: str) -> SecretDetector:
    r"""Build a detector for a key whose `prefix` starts a word or follows an escape (\n, %3D)."""
    boundary = rf"(?:(?<![A-Za-z0-9]{prefix})|(?<=\\[nrt]{prefix})|(?<=%[0-9A-F]{{2}}{prefix}))"
    return SecretDetector(prefix, prefix + boundary + body_pattern)


BUILTIN_DETECTORS = [
    _build_key_detector(
        "sk-",
        rf"(?:ant-[\w-]+|(?:proj|svcacct|admin)-[\w-]{{12,}}|{_RANDOM_LOOKAHEAD}[\w-]{{20,}})",
    ),
    # Anthropic and OpenAI keys are also detected in the middle of a word.
    SecretDetector("sk-", rf"sk-(?:ant|proj)-{_RANDOM_LOOKAHEAD}[\w-]{{20,}}"),
    SecretDetector("k_live_", r"[sr]k_live_[A-Za-z0-9]{16,}"),  # Stripe
    SecretDetector("k_test_", r"[sr]k_test_[A-Za-z0-9]{16,}"),
    _build_key_detector("gsk_", r"[A-Za-z0-9]{40,}"),  # Groq
    _build_key_detector("xai-", r"[A-Za-z0-9]{40,}"),
    _build_key_detector("hf_", r"[A-Za-z0-9]{30,}"),
    _build_key_detector("gh", r"[pousr]_[A-Za-z0-9]{30,}"),
    _build_key_detector("github_pat_", r"\w{30,}"),
    _build_key_detector("npm_", r"[A-Za-z0-9]{30,}"),
    _build_key_detector("glpat-", r"[\w-]{20,}"),
    _build_key_detector("xox", r"[abeprs]-\d[\w-]{15,}"),  # Slack
    _build_key_detector("AKIA", r"[A-Z0-9]{16}\b"),  # AWS
    _build_key_detector("AIza", r"[\w-]{35,}"),  # Google
    _build_key_detector("eyJ", r"[\w-]{10,2000}+\.eyJ[\w-]{10,}\.[\w-]{10,}"),  # a JSON Web Token
    SecretDetector("Bearer ", r"Bearer (?P<secret>(?=[\w.~+/-]{0,80}?\d)[\w.~+/-]{20,}=*)"),
    SecretDetector("Basic ", r"(?i:authorization)\W{1,8}Basic (?P<secret>[A-Za-z0-9+/]{12,}=*)"),
    *(  # a parameter of a URL's query or of a connection string
        SecretDetector(
            name, rf"[?&;][\w-]{{0,20}}?{name}(?P<secret>{_RANDOM_LOOKAHEAD}[\w%+/.~-]{{16,}}=*)"
        )
        for name in ("key=", "Key=", "token=", "secret=", "sig=")
    ),
    SecretDetector(";Password=", r";Password=(?P<secret>(?=[^\s;]*\d)[^\s;\"'\\]{6,})"),
    SecretDetector("hooks.slack.com/", r"hooks\.slack\.com/services/(?P<secret>\w+/\w+/\w{16,})"),
    SecretDetector(
        "PRIVATE KEY-----",
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<secret>(?:(?:\s|\\+[nr])*+[A-Za-z0-9+/=]{16,}+)+"
        r"(?:(?:\s|\\+[nr])*+[A-Za-z0-9+/=]++(?=(?:\s|\\+[nr])*+-----END))?)",
    ),
    SecretDetector(  # the password in a URL
        "://",
        rf"://[\w.%+-]{{0,200}}+:(?!{_PLACEHOLDER_PASSWORD}|\d+[?,;|])"
        r"(?P<secret>[\w!$%&()*+,.:;=?@^|~#-]{1,200})@(?=[\w\[])",
    ),
]


def remove_known_keys(text: str) -> str:
    """Remove the credentials that have a known format, identically on every machine."""
    for substring, pattern in BUILTIN_DETECTORS:
        text = re.sub(pattern, "", text) if substring in text else text
    return text


def build_secret_detectors(secret: str) -> list[SecretDetector]:
    """Build detectors for a known secret: literal, repeatedly escaped or URL-encoded, or base64."""
    longest_alphanumeric_run = max(re.findall("[A-Za-z0-9]*", secret), key=len)
    pattern = "".join(map(_build_character_pattern, secret))
    if secret.isdigit():  # must not match a part of a longer number
        pattern = rf"(?<!\d)(?<!\d\.){pattern}(?!\.?\d)"
    base64_detectors = [
        SecretDetector(fragment, re.escape(fragment))
        for fragment in _iter_base64_fragments(secret)
        if len(fragment) >= _MIN_BASE64_LENGTH
    ]
    return [SecretDetector(longest_alphanumeric_run, pattern), *base64_detectors]


@functools.cache
def _build_character_pattern(character: str) -> str:
    """Build a pattern for a character, literal or in its Python, JSON, URL or HTML encoding."""
    if character.isascii() and character.isalnum():
        return character
    if character == "\\":
        return r"(?:(?:\\\\){1,8}|\\|%(?:25)*5[Cc])"
    code_point = ord(character)
    utf8_bytes = character.encode(errors="replace")
    escapes = {
        ascii(character)[1:-1],
        json.dumps(character)[1:-1],
        repr(utf8_bytes)[2:-1],
        f"\\u{code_point:04x}",
    }
    encodings = [
        # Each further level of escaping doubles the backslashes, or turns % into %25.
        *(re.escape(escape).replace(r"\\", r"\\{1,8}") for escape in sorted(escapes - {character})),
        "".join(f"%(?:25)*{byte:02x}" for byte in utf8_bytes),
        f"&#0*{code_point};",
        f"&#x{code_point:x};",
        re.escape(html.escape(character)),
    ]
    if character == " ":
        encodings.append(r"\+")
    literal = re.escape(character)
    return rf"(?:(?i:{'|'.join(encodings)})|\\{{1,15}}{literal}|{literal})"


def _iter_base64_fragments(secret: str) -> Iterator[str]:
    """Yield the base64 of `secret` at each of its three possible byte alignments.

    Characters at either end that also depend on the surrounding bytes are omitted.
    """
    for byte_offset, start in enumerate((0, 2, 3)):
        data = bytes(byte_offset) + secret.encode(errors="replace")
        yield base64.b64encode(data).decode()[start : len(data) * 4 // 3]
