import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import pytest
from provider import MockError, MockReply, build_tool_use_reply, get_system_text, get_user_text

import evalkit as ek

HAIKU, SONNET = "claude-haiku-4-5", "claude-sonnet-5-6"
MODELS = [HAIKU, "openai:gpt-4o-mini", "openai-responses:gpt-4o-mini"]
TURNS = ["Hello", "Where is order 7?", "Thanks"]
CASES = [{"id": "order", "turns": TURNS, "expected_tools": ["track"]}]
TRACK_TOOL_SCHEMA = {
    "name": "track",
    "description": "Where an order is.",
    "input_schema": {"type": "object", "properties": {"order": {"type": "integer"}}},
}


def track(order: int) -> str:
    """Where an order is."""
    return f"{order} is in Leeds"


def handle_shop_request(body):
    """Reply as the simulated user or as the shop's agent, depending on the system prompt."""
    user_text = get_user_text(body)
    if "playing a user" in get_system_text(body):
        return ["Where is order 7?", "Thanks", "[DONE]"][len(get_turns(body)) // 2]
    if user_text == "Where is order 7?":
        return build_tool_use_reply("track", order=7)
    return "It is in Leeds." if "Leeds" in json.dumps(user_text) else f"Re: {user_text}"


def get_turns(body):
    return [turn for turn in body.get("messages") or body["input"] if turn.get("role") != "system"]


def get_steps(trial):
    return [(entry["type"], entry.get("text") or entry["result"]) for entry in trial.transcript]


EXPECTED_STEPS = [
    *[("user", "Hello"), ("assistant", "Re: Hello")],
    *[("user", "Where is order 7?"), ("tool_call", "7 is in Leeds")],
    *[("assistant", "It is in Leeds."), ("user", "Thanks"), ("assistant", "Re: Thanks")],
]


@pytest.mark.parametrize("model", MODELS)
def test_scripted_turns_carry_their_tool_history(provider, model):
    provider.reply_handler = handle_shop_request
    agent = ek.Prompt(model, "Help.", tools=[track])
    suite = ek.Suite(CASES, ek.Conversation(agent), ek.tools_called())
    assert suite.estimate().model_calls == 3
    for _ in range(2):
        [trial] = suite.run()
        assert (trial.status, trial.output, get_steps(trial)) == (
            "pass",
            "Re: Thanks",
            EXPECTED_STEPS,
        )
        assert trial.cost_usd == pytest.approx(provider.billed_usd)
    assert len(provider.requests) == 4 and "7 is in Leeds" in json.dumps(provider.requests[-1])


@pytest.mark.parametrize("model", MODELS)
def test_a_simulated_user_has_its_own_cost_and_ends_the_conversation(provider, model):
    provider.reply_handler = handle_shop_request
    user = ek.Prompt(model, "You want {{ goal }}.")
    task = ek.Conversation(ek.Prompt(SONNET, tools=[track]), user=user)
    [trial] = run = ek.Suite([{"goal": "a parcel"}], task, ek.tools_called("track")).run()
    assert (trial.status, trial.model, get_steps(trial)) == ("pass", SONNET, EXPECTED_STEPS[2:])
    assert "You want a parcel." in get_system_text(provider.requests[0])
    simulated_user_requests = [body for body in provider.requests if body["model"] != SONNET]
    assert len(simulated_user_requests) == 3 and "track" not in json.dumps(simulated_user_requests)
    assert run.totals["spent_usd"] == pytest.approx(provider.billed_usd)
    provider.usage_records[:] = [entry for entry in provider.usage_records if entry[0] != SONNET]
    assert trial.judge_cost_usd == pytest.approx(provider.billed_usd)


def test_simulated_user_continues_after_scripted_turns_until_max_turns(provider):
    provider.reply_handler = lambda body: "More"
    task = ek.Conversation(lambda messages: len(messages), user=ek.Prompt(HAIKU), max_turns=3)
    [trial] = ek.Suite([{"turns": ["Hi"], "expected": 5}], task, ek.exact()).run()
    assert [text for _, text in get_steps(trial)] == ["Hi", "1", "More", "3", "More", "5"]
    assert (trial.status, trial.model, trial.cost_usd) == ("pass", None, None)


def test_interrupted_conversation_is_an_error_and_its_cost_is_recorded(provider):
    provider.set_replies("Hello", "Hi", MockError(400, "no more"))
    task = ek.Conversation(ek.Prompt(SONNET), user=ek.Prompt(HAIKU))
    [trial] = ek.Suite([{"input": "Go"}], task, ek.regex(".")).run()
    assert (trial.status, get_steps(trial)) == ("error", [("user", "Hello"), ("assistant", "Hi")])
    assert trial.spent_usd == pytest.approx(provider.billed_usd)


def run_sdk_agent(messages):
    while True:
        reply = anthropic.Anthropic().messages.create(
            model=HAIKU, max_tokens=99, system="Help.", tools=[TRACK_TOOL_SCHEMA], messages=messages
        )
        messages.append({"role": "assistant", "content": reply.content})
        if (call := reply.content[-1]).type != "tool_use":
            return call.text
        result = {"type": "tool_result", "tool_use_id": call.id, "content": track(**call.input)}
        messages.append({"role": "user", "content": [result]})


@pytest.mark.parametrize("executor", [None, ThreadPoolExecutor(1)])
def test_messages_appended_by_an_sdk_agent_persist_across_turns(provider, executor):
    provider.reply_handler = handle_shop_request
    suite = ek.Suite(CASES, ek.Conversation(run_sdk_agent), ek.tools_called(only=True))
    [trial] = suite.run(executor=executor)
    assert (trial.status, get_steps(trial)) == ("pass", EXPECTED_STEPS), trial.error
    assert len(provider.requests[-1]["messages"]) == 7


def test_the_baseline_keeps_the_instructions_of_an_agent_that_calls_the_sdk(provider):
    cases = [{"turns": [f"Hello {n}", f"Bye {n}"]} for n in range(4)]
    ek.Suite(cases, ek.Conversation(run_sdk_agent), ek.regex(".")).accept()
    baseline_text = Path("suite.baseline.jsonl").read_text()
    assert "Help." in baseline_text and "Hello" not in baseline_text.partition('"id"')[0]


def test_http_agent_receives_messages_and_tools_called_errors_without_tool_data(provider):
    request_bodies = []
    provider.routes["/chat"] = lambda body: request_bodies.append(body) or "Yes"
    provider.reply_handler = lambda body: {"explanation": "", "verdict": "pass"}
    scorers = [ek.tools_called(never="refund"), ek.judge("Polite.", transcript=True)]
    task = ek.Conversation(ek.Http(f"{provider.url}/chat"))
    [trial] = ek.Suite([{"turns": TURNS}], task, scorers).run()
    assert [(body["input"], len(body["messages"])) for body in request_bodies] == [
        *zip(TURNS, (1, 3, 5), strict=True)
    ]
    assert len({body["conversation_id"] for body in request_bodies}) == 1
    assert [row.passed for row in trial.scores] == [None, True] and "no tool calls" in trial.error
    assert all(turn in get_user_text(provider.requests[-1]) for turn in TURNS)


def test_command_can_be_the_agent():
    script = "import json, sys; print(len(json.load(sys.stdin)['messages']))"
    task = ek.Conversation(ek.Command([sys.executable, "-c", script]))
    assert ek.Suite([{"turns": ["a", "b"], "expected": "3"}], task, ek.exact()).run().pass_rate == 1


@pytest.mark.parametrize(
    ("last_reply", "expected_user_turns"),
    [
        ("Yes, cancel it. [DONE]", ["Hi", "Yes, cancel it."]),
        ("**[Done]**\nBye", ["Hi", "Bye"]),
        ('"[DONE]."', ["Hi"]),
    ],
)
def test_text_accompanying_the_done_marker_is_the_last_user_turn(
    provider, last_reply, expected_user_turns
):
    provider.reply_handler = lambda body: last_reply
    task = ek.Conversation(lambda messages: "ok", user=ek.Prompt(HAIKU, "Cancel your order."))
    [trial] = ek.Suite([{"turns": ["Hi"]}], task, ek.regex(".")).run()
    assert [text for kind, text in get_steps(trial) if kind == "user"] == expected_user_turns
    assert len(provider.requests) == 1


def test_changing_the_simulated_user_invalidates_the_baseline(provider):
    provider.reply_handler = lambda body: "[DONE]"

    def make_suite(persona):
        task = ek.Conversation(lambda messages: "ok", user=ek.Prompt(HAIKU, persona))
        return ek.Suite([{"turns": ["Hi"]}], task, ek.regex("."))

    make_suite("Be stubborn.").accept()
    assert make_suite("Be stubborn.").check().verdict == "pass"
    check = make_suite("Give up at once.").check()
    assert check.verdict == "invalid" and "simulated user" in " ".join(check.reasons)


@pytest.mark.parametrize("tools", ["tools.json", json.dumps([TRACK_TOOL_SCHEMA])])
def test_suite_file_supports_tool_schemas_with_a_handler(provider, tools):
    provider.reply_handler = handle_shop_request
    function = {"name": "track", "parameters": TRACK_TOOL_SCHEMA["input_schema"]}
    Path("tools.json").write_text(json.dumps([{"type": "function", "function": function}]))
    Path("shop.py").write_text(
        "def call_tool(name, arguments):\n    return f'{arguments[\"order\"]} is in Leeds'"
    )
    Path("cases.csv").write_text('turns,goal\n"[""Hello""]",a parcel\n')
    Path("suite.yaml").write_text(f"""
        cases: cases.csv
        scorers: [tools_called: track]
        task:
          model: {SONNET}
          tools: {tools}
          handler: shop:call_tool
          conversation: {{user: {{model: {HAIKU}, system: "Get {{{{ goal }}}}"}}, max_turns: 2}}
    """)
    provider.set_replies(
        "Re: Hello", "Where is order 7?", build_tool_use_reply("track", order=7), "It is in Leeds."
    )
    [trial] = ek.Suite.load(".").run()
    assert (trial.status, get_steps(trial)) == ("pass", EXPECTED_STEPS[:5]), trial.error


def test_tool_argument_validation_error_is_returned_to_the_model(provider):
    provider.set_replies(build_tool_use_reply("track", order="seven"), "Sorry")
    task = ek.Prompt(HAIKU, tools=[TRACK_TOOL_SCHEMA], handler=lambda name, arguments: 1 / 0)
    [trial] = ek.Suite([{"input": "q"}], task, ek.regex(".")).run()
    [call] = trial.transcript
    assert call["failed"] and "not of type 'integer'" in call["result"]


@pytest.mark.parametrize(
    ("turns", "agent", "message"),
    [
        ([], lambda messages: "", "has no `turns`"),
        (["Hi", ""], lambda messages: "", "must be the text of a user message"),
        ([{"role": "assistant", "content": "Hi"}], lambda messages: "", "text of a user message"),
        ('["Hi", "there]', lambda messages: "", "not a valid JSON list"),
        (["Hi"], lambda input: "", "needs a `messages` parameter"),
    ],
)
def test_invalid_turns_or_agent_signature_is_rejected(turns, agent, message):
    with pytest.raises(ek.ConfigError, match=message):
        ek.Suite([{"turns": turns}], ek.Conversation(agent), ek.regex("."))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [TRACK_TOOL_SCHEMA]}, "needs a `handler"),
        ({"tools": [{"name": "track"}], "handler": max}, "needs a `name`, and"),
        ({"tools": [TRACK_TOOL_SCHEMA], "handler": track}, r"must take \(name, arguments\)"),
        ({"tools": [track], "handler": track}, "`tools` has none"),
    ],
)
def test_tools_that_cannot_be_called_are_refused(options, message):
    with pytest.raises(ek.ConfigError, match=message):
        ek.Prompt(HAIKU, **options)


def test_tools_called_includes_calls_listed_in_previous_turns():
    def list_tool_calls(messages):
        return {"calls": ["refund"] if len(messages) == 1 else ["track"]}

    scorers = [ek.tools_called(never="refund", field="calls")]
    [trial] = ek.Suite(CASES, ek.Conversation(list_tool_calls), scorers).run()
    assert trial.status == "fail" and "called refund" in trial.scores[0].reason


def test_unknown_tool_name_in_never_is_rejected():
    agent = ek.Prompt(HAIKU, tools=[TRACK_TOOL_SCHEMA], handler=lambda name, arguments: "")
    with pytest.raises(ek.ConfigError, match="Did you mean 'track'"):
        ek.Suite(CASES, ek.Conversation(agent), ek.tools_called(never="tracks"))


def test_cases_may_use_turns_or_input_and_neither_is_silently_ignored():
    cases = [{"input": "a"}, {"turns": ["a", "b"]}]
    task = ek.Conversation(lambda messages: "x")
    run = ek.Suite(cases, task, ek.contains("x")).run()
    assert [len(trial.transcript) for trial in run] == [2, 4]
    with pytest.raises(ek.ConfigError, match="would never get"):
        ek.Suite(cases, ek.Prompt(HAIKU), ek.contains("x"))
    with pytest.raises(ek.ConfigError, match="would not be sent"):
        ek.Suite([{"input": "a", "turns": ["b"]}], task, ek.contains("x"))


def test_the_estimate_for_mutate_covers_the_simulated_user(provider):
    provider.reply_handler = lambda body: "Hello"
    task = ek.Conversation(ek.Prompt(HAIKU, "Be kind."), user=ek.Prompt(SONNET), max_turns=1)
    suite = ek.Suite([{"goal": "a"}], task, ek.contains("Hello"))
    suite.accept(repetitions=1)
    estimate = suite.estimate_mutation()
    assert estimate.cost_usd == pytest.approx(estimate.calls * provider.billed_usd)


@pytest.mark.parametrize("system", ["Help.", "Help with: {{ input }}"])
@pytest.mark.parametrize("max_tokens", [100, 64_000], ids=["unstreamed", "streamed"])
def test_thinking_blocks_and_system_prompt_are_resent_unchanged(provider, system, max_tokens):
    provider.should_think = True
    provider.reply_handler = handle_shop_request
    agent = ek.Prompt(SONNET, system, tools=[track], max_tokens=max_tokens)
    turns = ["Where is order 7?", "Hello", "Where is order 7?"]
    for turn_count in (2, 3):  # the second run continues from cached replies
        cases = [{"id": "order", "turns": turns[:turn_count]}]
        [trial] = ek.Suite(cases, ek.Conversation(agent), ek.regex(".")).run()
        assert trial.status == "pass", trial.error
    assert len(provider.requests) == 5
    assert json.dumps(provider.requests[-1]).count('"signature"') == 4
    assert {get_system_text(body) for body in provider.requests} == {
        system.replace("{{ input }}", turns[0])
    }


@pytest.mark.parametrize(
    ("model", "expected_text"),
    [("openai:local", "reasoning_content"), ("openai-responses:local", "encrypted_content")],
)
def test_reasoning_of_a_final_reply_is_resent_to_openai_apis(provider, model, expected_text):
    provider.set_replies(MockReply("Hi", message_overrides={"reasoning_content": "A greeting."}))
    task = ek.Conversation(ek.Prompt(model))
    assert ek.Suite([{"turns": ["a", "b"]}], task, ek.regex("Hi")).run().pass_rate == 1
    assert expected_text in get_turns(provider.requests[1])[1]


def test_structured_reply_is_resent_without_reformatting(provider):
    provider.set_replies('{ "ok" :true}')
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}}
    task = ek.Conversation(ek.Prompt(HAIKU, schema=schema))
    ek.Suite([{"turns": ["a", "b"]}], task, ek.regex(".")).run()
    assert provider.requests[1]["messages"][1]["content"] == '{ "ok" :true}'


@pytest.mark.parametrize("should_think", [False, True])
def test_conversation_continues_after_an_empty_agent_reply(provider, should_think):
    provider.should_think = should_think
    provider.set_replies("Hi", "", "Bye")
    task = ek.Conversation(ek.Prompt(SONNET))
    [trial] = ek.Suite([{"turns": TURNS}], task, ek.regex("Bye")).run()
    assert trial.status == "pass", trial.error


@pytest.mark.parametrize(
    "invalid_reply", [" ", MockReply("No.", "refusal"), MockReply("Wh", "max_tokens"), "[DONE]"]
)
def test_invalid_reply_of_the_simulated_user_is_not_cached(provider, invalid_reply):
    provider.set_replies(invalid_reply, "Hello [DONE]")
    task = ek.Conversation(lambda messages: "ok", user=ek.Prompt(HAIKU))
    suite = ek.Suite([{"goal": "a"}], task, ek.regex("ok"))
    [first_trial], [second_trial] = suite.run(), suite.run()
    assert "simulated user" in first_trial.error and first_trial.output is None
    assert (first_trial.status, second_trial.status) == ("error", "pass")
