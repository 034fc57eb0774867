"""Placeholder API keys, which let an app's SDK build requests that a recording then answers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evalkit._utils.credentials import find_dotenv_files, read_dotenv_variables

_PLACEHOLDER_KEY = "no-api-key-is-set"
_KEY_VARIABLES = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY")
_SDK_VARIABLE_PREFIXES = ("ANTHROPIC_", "OPENAI_")
_CREDENTIAL_WORDS = ("KEY", "TOKEN", "PROFILE", "FEDERATION")


@contextmanager
def use_placeholder_keys(directory: Path) -> Iterator[None]:
    """Set both SDKs' key variables inside the block, unless any of their credentials is set.

    An SDK raises before it builds a request if it has no key, as in a fork's pull request.

    Args:
        directory: A directory whose `.env` files count as the environment. A placeholder would
            keep an app from loading its key from them.
    """
    variables = list(os.environ.items())
    for path in find_dotenv_files(directory):
        variables += read_dotenv_variables(path)
    if any(value and _is_credential(name) for name, value in variables):
        yield
        return
    empty_names = [name for name in _KEY_VARIABLES if name in os.environ]
    os.environ.update(dict.fromkeys(_KEY_VARIABLES, _PLACEHOLDER_KEY))
    try:
        yield
    finally:
        for name in _KEY_VARIABLES:
            if os.environ.get(name) == _PLACEHOLDER_KEY:  # the app may have set its own key
                os.environ[name] = ""
                if name not in empty_names:
                    del os.environ[name]


def _is_credential(name: str) -> bool:
    return name.startswith(_SDK_VARIABLE_PREFIXES) and any(
        word in name for word in _CREDENTIAL_WORDS
    )
