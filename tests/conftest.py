import os
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings
from provider import FAKE_API_KEY, MockProvider

from evalkit.cli import cli

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Shorten the outage timeout from 5 minutes to 1 s, so a permanent HTTP 529 gives errors quickly.
os.environ["EVALKIT_OUTAGE_WAIT_S"] = "1"

REPOSITORY = Path(__file__).parent.parent
PUBLIC_DATA = Path(os.environ.get("EVALKIT_PUBLIC_DATA", REPOSITORY.parent / "shared" / "data"))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Run each test in an empty directory, with its own store and modules, and no credentials."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OPENAI_", "GITHUB_", "SLACK_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(tmp_path / "no-profile"))
    monkeypatch.setenv("EVALKIT_HOME", str(tmp_path / ".evalkit"))
    monkeypatch.chdir(tmp_path)
    initial_modules = set(sys.modules)
    yield
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(str(tmp_path))]
    for name in sys.modules.keys() - initial_modules:
        if str(getattr(sys.modules[name], "__file__", None)).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(scope="session")
def repository():
    return REPOSITORY


@pytest.fixture(scope="session")
def public_data():
    if not PUBLIC_DATA.is_dir():
        pytest.skip("public datasets not found; set EVALKIT_PUBLIC_DATA to their directory")
    return PUBLIC_DATA


@pytest.fixture
def provider(isolated, monkeypatch):
    """A `MockProvider` on loopback, set as the base URL of the Anthropic and OpenAI SDKs."""
    with MockProvider() as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", FAKE_API_KEY)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        yield server
        server.shutdown()


@pytest.fixture
def evalkit():
    """A function that invokes the CLI in-process: `evalkit("check", path).exit_code`."""
    return lambda *arguments: CliRunner().invoke(
        cli, list(map(str, arguments)), catch_exceptions=False
    )


@pytest.fixture
def examples(tmp_path):
    """A copy of the example suites, at `datasets/` in the working directory."""
    ignore_generated = shutil.ignore_patterns(".evalkit", "__pycache__")
    return Path(
        shutil.copytree(REPOSITORY / "datasets", tmp_path / "datasets", ignore=ignore_generated)
    )


@pytest.fixture(scope="module")  # Playwright runs an event loop on this thread while it is open
def browser():
    """Chromium, from EVALKIT_CHROMIUM or PATH. If it is missing, fail in CI and skip elsewhere."""
    from playwright.sync_api import sync_playwright

    executable_names = (
        os.environ.get("EVALKIT_CHROMIUM", "chromium"),
        "chromium-browser",
        "google-chrome",
    )
    executable_path = next(filter(None, map(shutil.which, executable_names)), None)
    if not executable_path:
        if os.environ.get("CI"):
            pytest.fail("Chromium is not installed")
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable_path)
        yield chromium
        chromium.close()
