"""A LiteLLM app's calls, which go through httpx, are costed, transcribed and budgeted."""

import json
import subprocess
from pathlib import Path

import pytest
from pipeline.helpers import require_installed

pytestmark = [
    pytest.mark.third_party_app,
    pytest.mark.parametrize(
        "call_style", ["anthropic sync", "anthropic async", "openai sync", "openai async"]
    ),
]


@pytest.fixture(scope="module")
def results(repository, tmp_path_factory):
    """The measurements of litellm_app.py, by call style."""
    python = repository / ".venv-litellm" / "bin" / "python"
    require_installed(python.exists(), "LiteLLM")
    directory = tmp_path_factory.mktemp("litellm")
    env = {
        "HOME": str(directory),
        "EVALKIT_HOME": str(directory / ".evalkit"),
        "PYTHONPATH": str(repository / "tests"),
        "LITELLM_MODE": "PRODUCTION",  # otherwise LiteLLM loads the nearest .env
        # Without these two, LiteLLM downloads its price list and its list of beta headers.
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    script = Path(__file__).with_name("litellm_app.py")
    subprocess.run([python, script], cwd=directory, env=env, check=True, timeout=180)
    return json.loads((directory / "results.json").read_text())


def test_cost_equals_provider_bill(results, call_style):
    result = results[call_style]
    assert (result["errors"], result["pass_rate"]) == ([], 1)
    assert result["cost_usd"] == pytest.approx(result["billed_usd"])
    assert result["transcript"] == [{"type": "text", "text": "question 0"}]


def test_budget_is_never_exceeded(results, call_style):
    result = results[call_style]
    assert "within the budget" in result["stop_message"]
    assert 0 < result["billed_under_budget_usd"] <= result["budget_usd"]
