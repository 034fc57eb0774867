"""An SDK app with five routes and a judge, and its simulated model, for the replay benchmarks."""

import json
import os
import random
import re
import subprocess
import sys
import uuid
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from provider import FAKE_API_KEY, MockProvider, MockReply, get_user_text

ROUTES = ("billing", "shipping", "returns", "account", "product")
FLAKY_CASE_INTERVAL = 9  # coprime with the number of routes, so that each has flaky cases
FLAKY_FAILURE_RATE = 0.2
GREETINGS = ("Thanks for writing.", "Hello!", "Good question.", "I have looked into this.")
CLOSINGS = ("Is there anything else?", "Have a good day.", "Write again if you need to.")
BODY = "I have checked your account, and here is what happens next and when. " * 4

APP = '''"""Answers support tickets."""

from pathlib import Path

import anthropic

PROMPTS = Path(__file__).with_name("prompts")
client = anthropic.Anthropic()


def select_route(ticket):
    return ticket.partition(":")[0]


def build_system_prompt(route):
    shared = (PROMPTS / "shared.md").read_text()
    return shared + (PROMPTS / f"{route}.md").read_text()


def answer(input):
    reply = client.messages.create(
        model="claude-sonnet-5-6",
        max_tokens=1000,
        system=build_system_prompt(select_route(input)),
        messages=[{"role": "user", "content": input}],
    )
    return reply.content[-1].text.strip()
'''
SUITE = """name: support
cases: cases.jsonl
task: {function: "app:answer"}
scorers:
  - judge: The reply resolves the ticket.
"""


def write_project(directory, case_count):
    """Write the app, its prompts, its unit test and a suite of `case_count` cases."""
    routes = [ROUTES[index % len(ROUTES)] for index in range(case_count)]
    cases = [
        {"id": f"c{index}", "category": route, "input": f"{route}: please help with ticket {index}"}
        for index, route in enumerate(routes)
    ]
    files = {
        ".gitignore": ".evalkit/\n__pycache__/\n",
        "README.md": "# Support\n",
        "app.py": APP,
        "prompts/shared.md": "You answer support tickets for a bookshop.\n",
        **{f"prompts/{route}.md": f"This ticket is about {route}.\n" for route in ROUTES},
        "tests/test_app.py": "import app\n",
        "evals/suite.yaml": SUITE,
        "evals/cases.jsonl": "".join(f"{json.dumps(case)}\n" for case in cases),
    }
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def start_provider(seed=0):
    """Start a loopback provider whose replies vary in wording, and fail at times on some cases."""
    rng = random.Random(seed)

    def generate_reply(body):
        text = str(get_user_text(body))
        if "output_config" in body:
            verdict = "pass" if "is resolved" in text else "fail"
            explanation = f"The reply is {rng.choice(['short', 'clear', 'polite'])}."
            content = json.dumps({"explanation": explanation, "verdict": verdict})
        else:
            index = int(re.search(r"\d+", text)[0])
            has_failed = index % FLAKY_CASE_INTERVAL == 0 and rng.random() < FLAKY_FAILURE_RATE
            status = f"Ticket {index} is {'unclear' if has_failed else 'resolved'}."
            content = f"{rng.choice(GREETINGS)} {status} {BODY}{rng.choice(CLOSINGS)}"
        return MockReply(content, body_overrides={"id": f"msg_{uuid.uuid4().hex}"})

    provider = MockProvider()
    provider.reply_handler = generate_reply
    return provider


def run_evalkit(provider, directory, *arguments):
    """Run a command in `directory`, and return its JSON output with the server's request count."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("ANTHROPIC_", "OPENAI_", "GITHUB_", "EVALKIT_"))
    }
    environment |= {"ANTHROPIC_BASE_URL": provider.url, "ANTHROPIC_API_KEY": FAKE_API_KEY}
    provider.requests.clear()
    process = subprocess.run(
        [Path(sys.executable).with_name("evalkit"), *arguments, "--json"],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
    )
    if not process.stdout or (arguments[0] == "accept" and process.returncode):
        raise RuntimeError(f"evalkit {' '.join(arguments)} failed: {process.stderr}")
    return json.loads(process.stdout) | {"request_count": len(provider.requests)}
