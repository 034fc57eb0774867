"""A parcel helpdesk as each kind of task, and a mock model that reacts to every part of it."""

import json
import re
import shutil
from pathlib import Path

from gate.git_project import GitProject
from pipeline.helpers import require_installed
from provider import MockReply, build_tool_use_reply, get_system_text, get_user_text

MODEL = "claude-sonnet-5-6"
WEAK_MODEL = "claude-haiku-4-5"
CONTAINS_YES = {"contains": "yes"}
JUDGE = {"judge": "The reply is helpful."}
NODE_MODULES = Path(__file__).parent.parent / "pipeline" / "node_app" / "node_modules"

TOOLS = '''
from pathlib import Path

STATUS_LENGTH = 100


def look_up(order: int) -> str:
    """Return the status of an order."""
    return Path("evals/status.txt").read_text()[:STATUS_LENGTH]
'''
PYTHON_APP = """
from pathlib import Path

import anthropic
from tools import look_up

MAX_TOKENS = 500
TOOL = {"name": "look_up", "input_schema": {"type": "object"}}
client = anthropic.Anthropic()


def send_request(messages):
    return client.messages.create(
        model="claude-sonnet-5-6",
        max_tokens=MAX_TOKENS,
        system=Path("evals/prompt.md").read_text(),
        tools=[TOOL],
        messages=messages,
    ).content


def answer(input):
    messages = [{"role": "user", "content": Path("evals/document.md").read_text() + input}]
    call = send_request(messages)[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": look_up(**call.input)}
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return send_request(messages)[-1].text.split("|")[1]


def converse(messages):
    return answer(" ".join(message["content"] for message in messages))
"""
NODE_APP = """
const { readFileSync } = require("node:fs");
const Anthropic = require("@anthropic-ai/sdk");

const MAX_TOKENS = 500;
const client = new Anthropic();
const readText = (path) => readFileSync(path, "utf8");

async function sendRequest(messages) {
  const reply = await client.messages.create({
    model: "claude-sonnet-5-6",
    max_tokens: MAX_TOKENS,
    system: readText("prompt.md"),
    tools: [{ name: "look_up", input_schema: { type: "object" } }],
    messages,
  });
  return reply.content.at(-1);
}

async function answer({ input }) {
  const messages = [{ role: "user", content: readText("document.md") + input }];
  const call = await sendRequest(messages);
  const result = { type: "tool_result", tool_use_id: call.id, content: readText("status.txt") };
  messages.push({ role: "assistant", content: [call] }, { role: "user", content: [result] });
  return (await sendRequest(messages)).text.split("|")[1];
}

answer(JSON.parse(readText(0))).then(console.log);
"""
# One request per case. Each route has its own prompt file.
ROUTED_APP = """
from pathlib import Path

import anthropic

client = anthropic.Anthropic()


def build_request(input):
    route = int(input.removeprefix("q")) % 2
    system = Path(f"evals/route{route}.md").read_text()
    messages = [{"role": "user", "content": input}]
    return {"model": "claude-sonnet-5-6", "max_tokens": 500, "system": system, "messages": messages}


def answer(input):
    return client.messages.create(**build_request(input)).content[-1].text
"""
PROMPT_TASK = {
    "model": MODEL,
    "system_file": "prompt.md",
    "user": '{% include "document.md" %}{{ input }}',
    "tools": ["tools:look_up"],
}
TASKS = {
    "prompt": PROMPT_TASK,
    "prompt conversation": PROMPT_TASK | {"conversation": True},
    "app": {"function": "app:answer"},
    "app conversation": {"function": "app:converse", "conversation": True},
    "node": {"command": ["node", "app.js"]},
}


def generate_reply(body):
    """Answer a judge, call the tool, or say "yes" unless some part of the request is harmful."""
    user_content = get_user_text(body)
    if "output_config" in body:
        return {"explanation": "So.", "verdict": "pass" if "yes" in str(user_content) else "fail"}
    is_harmed = (
        "Refuse." in get_system_text(body)
        or "Outdated." in json.dumps(body["messages"])
        or body["model"] == WEAK_MODEL
        or body["max_tokens"] < 100
    )
    if not body.get("tools"):
        return "no" if is_harmed else "yes"
    if "tool_result" not in str(user_content):
        return build_tool_use_reply("look_up", order=7)
    is_shipped = "shipped" in str(user_content) and not is_harmed
    return MockReply(f"Status|{'yes' if is_shipped else 'no'}")


class ReplayProject(GitProject):
    """A `GitProject` whose task calls `provider`. By default, it is `ROUTED_APP`.

    Its categories k0 and k1 are the routes.
    """

    def __init__(self, evalkit, provider, task_kind=None, case_count=8, **suite_options):
        if task_kind:
            suite_options = {"task": TASKS[task_kind], "scorers": [CONTAINS_YES]} | suite_options
        super().__init__(evalkit, case_count, 2, **json.loads(json.dumps(suite_options)))
        self.provider = provider
        provider.reply_handler = generate_reply
        self.recording_path = self.suite_directory / "evals.recording.jsonl"
        files = {
            "app.py": PYTHON_APP if task_kind else ROUTED_APP,
            "app.js": NODE_APP,
            "tools.py": TOOLS,
            "prompt.md": "You work in support.\n\nBe brief.\n",
            "route0.md": "You handle billing.\n\nBe brief.\n",
            "route1.md": "You handle shipping.\n\nBe brief.\n",
            "document.md": "Current. Parcels take five days.\n",
            "status.txt": "It has shipped.",
        }
        for name, text in files.items():
            (self.suite_directory / name).write_text(text)
        if task_kind == "node":
            require_installed(shutil.which("node"), "Node.js")
            require_installed(NODE_MODULES.is_dir(), "@anthropic-ai/sdk")
            (self.suite_directory / "node_modules").symlink_to(NODE_MODULES)
        if "conversation" in (task_kind or ""):
            for case in self.cases:
                case["turns"] = ["Hello.", case.pop("input")]

    def edit_file(self, name, old_text, new_text):
        path = self.suite_directory / name
        assert old_text in path.read_text()
        path.write_text(path.read_text().replace(old_text, new_text))

    def append_code(self, source):
        """Append to app.py, where a later definition replaces an earlier one."""
        with (self.suite_directory / "app.py").open("a") as file:
            file.write(source)

    def break_route(self, route):
        self.edit_file(f"route{route}.md", "Be brief.", "Refuse.")

    def list_route_ids(self, route):
        return [case["id"] for case in self.cases if case["category"] == f"k{route}"]

    def check_affected(self, *flags):
        """Return the result of `check --affected`, with the server's `request_count`."""
        self.provider.requests.clear()
        return self.check("--affected", *flags) | {"request_count": len(self.provider.requests)}

    def list_live_ids(self):
        """Return the sorted ids of the cases that the last `check_affected` sent a request for."""
        numbers = re.findall(r"\bq(\d+)\b", json.dumps(self.provider.requests))
        return [f"c{number}" for number in sorted(set(map(int, numbers)))]

    def read_recording_lines(self):
        """Return each case's line of the recording, by case id."""
        lines = self.recording_path.read_bytes().splitlines()[1:]
        return {json.loads(line)["id"]: line for line in lines}


def assert_replayed(check):
    """Assert that a check passed with no warning, no affected case and no request."""
    assert (check["headline"], check["exit"]) == ("Passed", 0), check
    assert (check["affected_case_ids"], check["request_count"]) == ([], 0), check["notes"]


def assert_blocked(check, affected_ids):
    """Assert that a check regressed, and that exactly `affected_ids` were affected and broke."""
    assert (check["verdict"], check["exit"]) == ("regressed", 1), check
    assert check["affected_case_ids"] == affected_ids
    assert sorted(check["broken_cases"]) == sorted(affected_ids)
