"""A sample app that does not import evalkit. The blame tests assert on its line numbers."""

from pathlib import Path

import anthropic

client = anthropic.Anthropic()
PROMPTS = Path(__file__).parent / "prompts"
CLASSIFIER_MODEL = "claude-haiku-4-5"
WRITER_MODEL = "claude-haiku-4-5"
SIGN_OFF = (
    "Sign off as Sam. Never promise a delivery date "
    "that the order does not show."
)  # fmt: skip
SYSTEM = "\n".join(
    [(PROMPTS / "role.md").read_text(), (PROMPTS / "policy.md").read_text(), SIGN_OFF]
)
LOOK_UP_TOOL = {
    "name": "look_up",
    "description": "Gives the status of an order.",
    "input_schema": {"type": "object", "properties": {"order": {"type": "string"}}},
}


def retrieve_customer_note(question):
    return f"Private note {question.split()[-1]}: this customer has written before."


def answer(question):
    classify_messages = [{"role": "user", "content": f"Name the topic of this ticket: {question}"}]
    topic = (
        client.messages.create(model=CLASSIFIER_MODEL, max_tokens=100, messages=classify_messages)
        .content[0]
        .text
    )
    turns = [{"role": "user", "content": f"{retrieve_customer_note(question)}\n\n{question}"}]
    while True:
        reply = client.messages.create(
            model=WRITER_MODEL, max_tokens=200, system=SYSTEM, tools=[LOOK_UP_TOOL], messages=turns
        )
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            break
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": "shipped"} for call in calls
        ]
        turns += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]
    polish_messages = [
        {"role": "user", "content": f"Polish this {topic} reply.\n{reply.content[0].text}"}
    ]
    with client.messages.stream(
        model=WRITER_MODEL, max_tokens=200, messages=polish_messages
    ) as stream:
        return "".join(stream.text_stream)
