"""Run a LiteLLM app against the mock provider, and write the measurements to results.json.

LiteLLM's requirements conflict with constraints.txt, so this runs in an environment of its own.
Importing LiteLLM takes seconds, so one process measures every call style.
"""

import json
import os
from pathlib import Path

import litellm
from provider import FAKE_API_KEY, MockProvider, MockReply, get_user_text

import evalkit as ek

MODELS = {"anthropic": "anthropic/claude-haiku-4-5", "openai": "openai/gpt-4o-mini"}
CASES = [{"input": f"question {n}", "expected": f"question {n}"} for n in range(8)]


def build_request(text, model):
    return {"model": model, "max_tokens": 100, "messages": [{"role": "user", "content": text}]}


def answer_sync(input, model):
    return litellm.completion(**build_request(input, model)).choices[0].message.content


async def answer_async(input, model):
    return (await litellm.acompletion(**build_request(input, model))).choices[0].message.content


def generate_100_tokens(body):
    """Echo the request in 100 output tokens, or as many as its limit allows."""
    content = get_user_text(body)
    output_tokens = min(100, body.get("max_completion_tokens") or body["max_tokens"])
    is_claude = body["model"].startswith("claude")
    keys = (
        ("input_tokens", "output_tokens") if is_claude else ("prompt_tokens", "completion_tokens")
    )
    return MockReply(
        content if isinstance(content, str) else content[0]["text"],
        "end_turn" if output_tokens == 100 else "max_tokens",
        dict(zip(keys, (10, output_tokens), strict=True)),
    )


def measure_task(provider, task):
    """Run `task` without a budget, then with half of what it was billed."""
    suite = ek.Suite(CASES, task, [ek.exact()], name="litellm")
    provider.usage_records.clear()
    run = suite.run(cache=False, progress=False)
    result = {
        "errors": [trial.error for trial in run if trial.error],
        "pass_rate": run.pass_rate,
        "cost_usd": run.totals["cost_usd"],
        "billed_usd": provider.billed_usd,
        "transcript": next(iter(run)).transcript,
        "budget_usd": provider.billed_usd / 2,
        "stop_message": "",
    }
    provider.usage_records.clear()
    try:
        suite.run(cache=False, progress=False, budget_usd=result["budget_usd"])
    except ek.RunStopped as error:
        result["stop_message"] = str(error)
    return result | {"billed_under_budget_usd": provider.billed_usd}


def main():
    with MockProvider() as provider:
        provider.reply_handler = generate_100_tokens
        os.environ.update(
            ANTHROPIC_BASE_URL=provider.url,
            ANTHROPIC_API_KEY=FAKE_API_KEY,
            OPENAI_BASE_URL=f"{provider.url}/v1",
            OPENAI_API_KEY=FAKE_API_KEY,
        )
        results = {
            f"{provider_name} {style}": measure_task(provider, ek.Function(function, model=model))
            for provider_name, model in MODELS.items()
            for style, function in {"sync": answer_sync, "async": answer_async}.items()
        }
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
