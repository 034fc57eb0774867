"""An app that works in production still works when evalkit edits or caches its requests."""

import itertools
from pathlib import Path

import anthropic
import openai
import pytest
from apps.sdk_helpers import (
    CLAUDE_MODEL,
    OPENAI_MODEL,
    build_echo_suite,
    build_request_body,
    build_tasks_by_call_style,
)
from pipeline.helpers import build_app_argv, sum_spend_usd
from provider import MockError, MockReply, get_user_text

import evalkit as ek


def reject_parameters(provider, names):
    """Make the provider respond 400 to a request that has any of `names`, and echo others."""

    def handle_request(body):
        for name in body.keys() & names:
            return MockError(400, f"Unsupported parameter: '{name}'", "unsupported_parameter")
        return MockReply(get_user_text(body), model=OPENAI_MODEL)

    provider.reply_handler = handle_request


@pytest.mark.parametrize(
    "rejected_names", [{"max_tokens"}, {"max_tokens", "max_completion_tokens"}]
)
def test_request_is_resent_without_a_rejected_token_limit(provider, rejected_names):
    reject_parameters(provider, rejected_names)
    client = openai.AzureOpenAI(
        azure_endpoint=provider.url, api_key="dummy", api_version="2024-10-21", max_retries=0
    )

    def run_app(input):
        return client.chat.completions.create(**build_request_body(input, "my-deployment"))

    task = ek.Function(run_app, price={"input": 0.15, "output": 0.6})
    run = build_echo_suite(3, task).run(budget_usd=1)
    assert [(trial.status, trial.error) for trial in run] == [("pass", None)] * 3
    assert run.totals["cost_usd"] == pytest.approx(provider.billed_usd)


def test_stream_is_resent_without_rejected_stream_options(provider):
    reject_parameters(provider, {"stream_options"})
    [trial] = run = build_echo_suite(1, build_tasks_by_call_style()["stream_chat"]).run()
    assert (trial.status, trial.error) == ("pass", None)
    assert provider.requests[-1] == build_request_body(trial.input, OPENAI_MODEL, stream=True)
    assert run.totals["cost_usd"] is None or run.totals["partial_trials"] == 1  # it had no usage


def test_rejection_of_the_apps_own_parameter_reaches_the_app(provider):
    reject_parameters(provider, {"stream_options"})
    client = openai.OpenAI(api_key="dummy", max_retries=0)
    fields = {"stream": True, "stream_options": {"include_usage": True}}

    def run_app(input):
        return list(
            client.chat.completions.create(**build_request_body(input, OPENAI_MODEL, **fields))
        )

    [trial] = build_echo_suite(1, run_app).run()
    assert trial.error.startswith("BadRequestError")
    assert len(provider.requests) == 1


@pytest.mark.parametrize("budget_usd", [None, 1])
def test_zero_max_tokens_is_sent_unchanged(provider, budget_usd):
    provider.routes["/v1/messages"] = lambda _: {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": CLAUDE_MODEL,
        "content": [],
        "stop_reason": "max_tokens",
        "usage": {"input_tokens": 1000, "output_tokens": 0},
    }

    def warm_prompt_cache(input):
        anthropic.Anthropic().messages.create(**build_request_body(input, max_tokens=0))
        return input

    [trial] = build_echo_suite(1, warm_prompt_cache).run(budget_usd=budget_usd)
    assert [body["max_tokens"] for body in provider.requests] == [0]
    assert (trial.status, trial.cost_usd) == ("pass", pytest.approx(0.001))


@pytest.fixture
def stored_response_ids(provider, monkeypatch):
    """The ids that the provider accepts as `previous_response_id`. Clear the set to expire them."""
    response_ids = set()
    counter = itertools.count()
    create_stateless_response = provider.create_response

    def create_response(body):
        body = dict(body)
        previous_id = body.pop("previous_response_id", None)
        if previous_id and previous_id not in response_ids:
            message = f"Previous response with id '{previous_id}' not found."
            return MockError(400, message, "previous_response_not_found"), None
        reply, response = create_stateless_response(body)
        response["id"] = f"resp_{next(counter)}"
        response_ids.add(response["id"])
        return reply, response

    monkeypatch.setattr(provider, "create_response", create_response)
    return response_ids


def send_follow_up(input):
    client = openai.OpenAI(api_key="dummy", max_retries=0)
    first_response = client.responses.create(
        model=OPENAI_MODEL, input=[{"role": "user", "content": input}]
    )
    return client.responses.create(
        model=OPENAI_MODEL,
        input=[{"role": "user", "content": Path("follow_up.txt").read_text()}],
        previous_response_id=first_response.id,
    ).output_text


@pytest.mark.parametrize("adapter", ["hook", "proxy"])
def test_trial_is_repeated_live_when_a_cached_response_id_has_expired(
    provider, stored_response_ids, adapter
):
    task = send_follow_up if adapter == "hook" else ek.Command(build_app_argv("follow-up"))
    suite = build_echo_suite(1, task, [ek.contains("Why")])
    spend_usd = 0
    for follow_up in ("Why?", "Why not?", "Why not?"):
        stored_response_ids.clear()
        Path("follow_up.txt").write_text(follow_up)
        [trial] = run = suite.run()
        assert (trial.output, trial.error) == (follow_up, None)
        assert [entry["text"] for entry in trial.transcript] == [trial.input, follow_up]
        spend_usd += sum_spend_usd(run.totals)
    assert spend_usd == pytest.approx(provider.billed_usd)
