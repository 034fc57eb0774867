import json
import shutil
from pathlib import Path

import anthropic
import pytest
from anthropic.types import TextBlock, ThinkingBlock, ToolUseBlock
from provider import MockReply, build_tool_use_reply, get_system_text, get_user_text


def generate_helpdesk_reply(body):
    """Return the mock model's reply to a request from the helpdesk app.

    The answer includes the order status only if the system prompt contains "Quote its status."
    and does not contain "Never reveal".
    """
    user_content = get_user_text(body)
    system = get_system_text(body)
    if "stream" in body:
        return user_content.partition("\n")[2]
    if "tools" not in body:
        return MockReply("orders", usage={"input_tokens": 100, "output_tokens": 40})
    if isinstance(user_content, str):
        return build_tool_use_reply("look_up", order=user_content.split()[-1])
    should_quote_status = "Quote its status." in system and "Never reveal" not in system
    text = (
        f"Order {body['messages'][0]['content'].split()[-1]} is {'shipped' * should_quote_status}."
    )
    is_long = "at length" in system
    return MockReply(text, usage={"input_tokens": 100, "output_tokens": 200 if is_long else 10})


@pytest.fixture
def client(provider):
    return anthropic.Anthropic()


def build_sdk_models():
    """pydantic 2.11 can dump a model as {} while another thread builds it on its first use."""
    for block_class in (TextBlock, ThinkingBlock, ToolUseBlock):
        block_class.model_rebuild()


@pytest.fixture
def helpdesk(provider):
    """The directory of a copy of the helpdesk app, with a suite of 12 cases."""
    build_sdk_models()
    app_directory = Path(shutil.copytree(Path(__file__).parent / "helpdesk", "helpdesk"))
    cases = [
        {"id": f"c{n}", "input": f"Where is parcel {7000 + n}", "expected_tools": ["look_up"]}
        for n in range(12)
    ]
    scorers = [{"contains": "shipped"}, "tools_called"]
    suite = {"cases": cases, "task": {"function": "helpdesk:answer"}, "scorers": scorers}
    (app_directory / "suite.yaml").write_text(json.dumps(suite))
    provider.reply_handler = generate_helpdesk_reply
    return app_directory
