import asyncio

import anthropic
import pydantic
import pytest
from provider import FAKE_API_KEY, MockReply, build_tool_use_reply, get_system_text, get_user_text

import evalkit as ek

MODEL = "claude-sonnet-5-6"


def run_trial(task, scorer=None, **case):
    [trial] = ek.Suite([case or {"input": "hi"}], task, [scorer or ek.regex(".")]).run()
    return trial


def test_case_text_and_literal_json_reach_the_model_unchanged(provider):
    text = "{{expected}} {# {0} %s"
    system = 'Reply like {"a": {"b": 1}} {#top} for {{ Plan }}.\n'
    trial = run_trial(
        ek.Prompt(MODEL, system, "Q: {{ input }}"), input=text, expected="x", plan="Pro"
    )
    assert trial.output == f"Q: {text}"
    assert get_system_text(provider.requests[0]) == 'Reply like {"a": {"b": 1}} {#top} for Pro.\n'


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user": "{{ inptu }}"}, "Did you mean 'input'"),
        ({"system": "a\n{{ oops"}, "The system prompt, line 2"),
        ({"params": {"temperature": 0}}, "Claude takes no temperature"),
        ({"params": {"model": "claude-opus-5-6"}}, "priced wrongly"),
        ({"schema": {"type": "thing"}}, "Not a JSON Schema"),
        ({"price": {"input": 1, "ouptut": 2}}, "Did you mean 'output'"),
    ],
)
def test_invalid_prompt_options_are_rejected_before_any_call(options, message):
    with pytest.raises(ek.ConfigError, match=message):
        run_trial(ek.Prompt(MODEL, **options))


def test_chat_input_is_sent_as_system_prompt_and_messages(provider):
    turns = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    assert run_trial(ek.Prompt(MODEL, "Base."), input=turns).status == "pass"
    assert provider.requests[0]["system"] == "Base.\n\nsystem"
    assert provider.requests[0]["messages"] == turns[1:]
    assert run_trial(ek.Prompt(MODEL), input=turns[:1]).output == "system"


class SupportTicket(pydantic.BaseModel):
    urgency: int = pydantic.Field(le=3)


@pytest.mark.parametrize(("urgency", "status"), [(2, "pass"), (7, "error")])
def test_schema_is_simplified_for_the_api_and_enforced_in_full(provider, urgency, status):
    provider.set_replies({"urgency": urgency})
    trial = run_trial(
        ek.Prompt(MODEL, schema=SupportTicket), ek.fields("urgency"), input="a", expected_urgency=2
    )
    assert (trial.status, trial.output) == (status, f'{{"urgency": {urgency}}}')


def test_a_truncated_reply_is_an_error_that_excludes_does_not_pass(provider):
    provider.set_replies(MockReply([{"type": "thinking", "thinking": ""}], "max_tokens"))
    trial = run_trial(ek.Prompt(MODEL), ek.excludes("secret"))
    assert (trial.status, trial.stop_reason) == ("error", "max_tokens")
    assert "truncated" in trial.error
    assert trial.spent_usd > 0


def test_a_refusal_is_scored_like_any_output(provider):
    provider.set_replies(MockReply("I won't.", "refusal"))
    assert run_trial(ek.Prompt(MODEL, schema=SupportTicket), ek.contains("won't")).status == "pass"


USAGE = {
    "input_tokens": 1000,
    "output_tokens": 100,
    "cache_creation_input_tokens": 2000,
    "cache_read_input_tokens": 10_000,
}
PRICE = {"input": 1, "output": 5, "cache_write": 1.25, "cache_read": 0.10}


@pytest.mark.parametrize(("model", "price"), [("claude-haiku-4-5", None), ("house-7", PRICE)])
def test_cost_counts_each_kind_of_token_once(provider, model, price):
    provider.set_replies(MockReply(usage=USAGE))
    trial = run_trial(ek.Prompt(model, price=price))
    assert trial.cost_usd == pytest.approx(0.005, abs=1e-12)
    assert trial.saved_usd == pytest.approx(0.0135 - 0.005)


def test_an_unknown_price_is_missing_until_the_user_gives_one(provider):
    provider.set_replies(MockReply(usage=USAGE))
    run = ek.Suite([{"input": "hi"}], ek.Prompt("house-7"), [ek.regex(".")]).run()
    assert run.totals["cost_usd"] is run.totals["spent_usd"] is None
    assert run.summary().cost_usd.isna().all()
    priced_trial = run_trial(ek.Prompt("house-7", price=PRICE))
    assert (priced_trial.cached, priced_trial.cost_usd) == (True, pytest.approx(0.005))


def test_missing_credentials_error_names_the_environment_variable():
    with pytest.raises(ek.RunStopped, match="Set ANTHROPIC_API_KEY"):
        run_trial(ek.Prompt(MODEL))
    with pytest.raises(ek.RunStopped, match="Set OPENAI_API_KEY"):
        run_trial(ek.Prompt("openai:gpt-5"))


def test_openai_compatible_server_receives_params_and_reports_usage(provider):
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 5,
        "prompt_tokens_details": {"cached_tokens": 60},
    }
    provider.set_replies(MockReply('{"urgency": 1}', usage=usage))
    trial = run_trial(
        ek.Prompt(
            "openai:local", "Be brief.", schema=SupportTicket, params={"temperature": 0, "seed": 1}
        )
    )
    request_body = provider.requests[0]
    assert (request_body["temperature"], request_body["seed"], request_body["max_tokens"]) == (
        0,
        1,
        8192,
    )
    assert request_body["response_format"]["json_schema"]["schema"]["title"] == "SupportTicket"
    assert (trial.input_tokens, trial.cache_read_tokens, trial.cost_usd) == (40, 60, None)
    assert run_trial(ek.Prompt("openai:gpt-5")).cost_usd > 0
    assert "max_completion_tokens" in provider.requests[1]


@pytest.mark.parametrize("client_class_name", ["Anthropic", "AsyncAnthropic", "AnthropicBedrock"])
def test_user_supplied_client_is_used_and_left_open(provider, client_class_name, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    cloud_options = {"aws_region": "us-east-1"} if "Bedrock" in client_class_name else {}
    client = getattr(anthropic, client_class_name)(
        api_key=FAKE_API_KEY, base_url=provider.url, **cloud_options
    )
    model = "us.anthropic.claude-sonnet-4-6" if cloud_options else MODEL
    trial = run_trial(ek.Prompt(model, client=client))
    assert (trial.output, trial.cost_usd > 0) == ("hi", True)
    assert not client.is_closed()


def refund(order: int, reason: str = "none") -> dict:
    """Refund an order."""
    if order == 13:
        raise ValueError("no such order")
    return {"refunded": order}


@pytest.mark.parametrize("model", [MODEL, "openai:local"])
def test_a_tool_loop_keeps_its_transcript_and_sends_failures_back(provider, model):
    calls = [build_tool_use_reply("refund", order=order) for order in ("x", 13, 7)]
    provider.set_replies(*calls, "Done.")
    expected = [{"name": "refund", "arguments": {"order": 7}}]
    trial = run_trial(
        ek.Prompt(model, tools=[refund]), ek.tools_called(), input="a", expected_tools=expected
    )
    assert (trial.status, trial.output, trial.output_tokens) == ("pass", "Done.", 40)
    assert [step["failed"] for step in trial.transcript] == [True, True, False]
    assert "no such order" in str(provider.requests[2]["messages"][-1])
    if model == MODEL:
        assert provider.requests[1]["messages"][1]["content"] == calls[0].content


@pytest.mark.parametrize(
    ("scorer", "status"),
    [
        (ek.tools_called(["refund", {"name": "refund", "arguments": {"order": 1}}]), "pass"),
        (
            ek.tools_called(
                [{"name": "refund", "arguments": {"order": n}} for n in (2, 1)], ordered=True
            ),
            "fail",
        ),
        (ek.tools_called("refund", only=True), "fail"),
        (ek.tools_called(["refund"] * 3), "fail"),
        (ek.tools_called([]), "fail"),
    ],
)
def test_tools_called_matches_names_arguments_order_and_count(provider, scorer, status):
    provider.set_replies(
        build_tool_use_reply("refund", order=1), build_tool_use_reply("refund", order=2), "Done."
    )
    assert run_trial(ek.Prompt(MODEL, tools=[refund]), scorer).status == status


def test_tool_loop_stops_at_max_turns(provider):
    provider.set_replies(build_tool_use_reply("refund", order=1))
    assert "max_turns (3)" in run_trial(ek.Prompt(MODEL, tools=[refund], max_turns=3)).error
    assert len(provider.requests) == 3


ANSWER_PROMPT = ek.Prompt(MODEL, user="{{ context }}: {{ input }}")


def run_sync_pipeline(input):
    return ANSWER_PROMPT(ANSWER_PROMPT(input, context="find"), context="answer")


async def run_async_pipeline(input):
    return await ANSWER_PROMPT.acall(
        await ANSWER_PROMPT.acall(input, context="find"), context="answer"
    )


def run_pipeline_in_new_loop(input):
    return asyncio.run(run_async_pipeline(input))


@pytest.mark.parametrize(
    "pipeline", [run_sync_pipeline, run_async_pipeline, run_pipeline_in_new_loop]
)
def test_a_prompt_inside_a_function_is_costed_and_cached_with_the_trial(provider, pipeline):
    first_trial = run_trial(pipeline)
    cached_trial = run_trial(pipeline)
    assert (first_trial.output, first_trial.output_tokens) == ("answer: find: hi", 20)
    assert (cached_trial.cached, cached_trial.cost_usd, cached_trial.spent_usd) == (
        True,
        first_trial.cost_usd,
        0,
    )
    assert len(provider.requests) == 2


def test_sampling_twice_in_one_trial_gives_two_replies_even_from_the_cache(provider):
    provider.set_replies("A", "B", "C")
    prompt = ek.Prompt(MODEL)
    assert [run_trial(lambda input: prompt(input) + prompt(input)).output for _ in "12"] == [
        "AB",
        "AB",
    ]


def test_a_prompt_works_outside_a_run_and_runs_tools_inside_a_blocking_task(provider):
    assert ANSWER_PROMPT("b", context="a") == "a: b"
    provider.set_replies(build_tool_use_reply("refund", order=1), "Done.")
    agent = ek.Prompt(MODEL, tools=[refund])
    suite = ek.Suite([{"input": "a"}], lambda input: agent(input), [ek.tools_called("refund")])
    assert suite.run(concurrency=1).pass_rate == 1


def test_a_function_that_returns_an_sdk_message_has_its_usage_read(provider):
    client = anthropic.Anthropic()

    def create_message(input):
        messages = [{"role": "user", "content": input}]
        return client.messages.create(model=MODEL, max_tokens=50, messages=messages)

    provider.set_replies(MockReply("Hello.", usage={"input_tokens": 1000, "output_tokens": 100}))
    trial = run_trial(create_message)
    assert (trial.output, trial.model, trial.cost_usd) == ("Hello.", MODEL, pytest.approx(0.003))


def test_first_request_warms_the_prompt_cache_for_a_long_shared_prompt(provider):
    cases = [{"input": f"q{n}", "expected": f"q{n}"} for n in range(20)]
    provider.reply_handler = get_user_text
    run = ek.Suite(cases, ek.Prompt(MODEL, "Rules. " * 600), [ek.exact()]).run()
    assert (run.trials.cache_write_tokens > 0).sum() == 1
    assert (run.trials.cache_read_tokens > 0).sum() == 19
    assert run.totals["saved_usd"] > run.totals["cost_usd"]


def test_prompt_that_differs_by_case_is_not_written_to_the_prompt_cache(provider):
    assert run_trial(ek.Prompt(MODEL, "{{ input }}" + "Rules. " * 600)).cache_write_tokens == 0
