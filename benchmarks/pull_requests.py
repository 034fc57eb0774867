"""Count the model requests that 30 pull requests cause, with and without `check --affected`.

Usage: python benchmarks/pull_requests.py

24 pull requests change no request, 4 change one route's prompt, and 2 change the shared prompt.
Each prompt change is accepted before it is merged, and is checked both before and after that. Every
command runs in a fresh clone, with an empty store. Requests are counted at the server.

The exit code is 1 if the `--affected` checks send over an eighth of the plain checks' requests in
either order, or send any for the 24.
"""

import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from routed_app import ROUTES, run_evalkit, start_provider, write_project

CASE_COUNT = 50
MAX_REQUEST_RATIO = 1 / 8
NO_REQUEST, ROUTE_PROMPT, SHARED_PROMPT = KINDS = ("no request", "route prompt", "shared prompt")
ORDERS = ("before accept", "after accept")
CHECK_FLAGS = {"plain": [], "affected": ["--affected"]}
REFACTORINGS = {
    "select_route": "parse_route",
    "PROMPTS": "PROMPT_DIRECTORY",
    'partition(":")': 'split(":", 1)',
    "reply": "response",
    "max_tokens=1000": "max_tokens=10**3",
    "def answer(input):": 'def answer(input: str) -> str:\n    """Answer one ticket."""',
    "import anthropic\n": "import logging\n\nimport anthropic\n\nlog = logging.getLogger()\n",
    "anthropic.Anthropic()": "anthropic.Anthropic(max_retries=4)",
    "    shared = (": "    assert route\n    shared = (",
    ".text.strip()": ".text.lstrip().rstrip()",
}


class PullRequest(NamedTuple):
    """An edit that replaces `old_text` in one file, or appends to it if that is empty."""

    kind: str
    path: str
    new_text: str
    old_text: str = ""


def list_pull_requests():
    """Return the 30 pull requests, in a seeded random order."""
    unit_test = "\n\ndef test_prompt_{0}():\n    assert app.build_system_prompt({1!r})\n"
    pull_requests = [
        *(PullRequest(NO_REQUEST, "README.md", f"\nSection {index}.\n") for index in range(9)),
        *(PullRequest(NO_REQUEST, "app.py", new, old) for old, new in REFACTORINGS.items()),
        *(
            PullRequest(NO_REQUEST, "tests/test_app.py", unit_test.format(route, route))
            for route in ROUTES
        ),
        *(PullRequest(ROUTE_PROMPT, f"prompts/{route}.md", "Be exact.\n") for route in ROUTES[:4]),
        PullRequest(SHARED_PROMPT, "prompts/shared.md", "Be polite.\n"),
        PullRequest(SHARED_PROMPT, "prompts/shared.md", "Use plain words.\n"),
    ]
    random.Random(0).shuffle(pull_requests)
    return pull_requests


def run_git(directory, *arguments):
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"]
    command = ["git", "-C", directory, *identity, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def clone_repository(origin, branch):
    """Return a new clone of `branch`, beside `origin`."""
    directory = Path(tempfile.mkdtemp(dir=origin.parent))
    run_git(directory, "clone", "--branch", branch, origin, ".")
    return directory


def push_changes(directory, branch):
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "--message", f"Update {branch}")
    run_git(directory, "push", "origin", f"HEAD:refs/heads/{branch}")


def create_merge_commit(origin, branch):
    """Return a new clone in which `branch` is merged into main, as CI checks it out."""
    directory = clone_repository(origin, "main")
    run_git(directory, "merge", "--no-ff", "--no-edit", f"origin/{branch}")
    return directory


def run_checks(provider, origin, branch):
    """Run each kind of check on the merge of `branch`, and return the results by kind."""
    results = {}
    for name, flags in CHECK_FLAGS.items():
        directory = create_merge_commit(origin, branch)
        base = run_git(directory, "rev-parse", "--short", "HEAD^1")
        arguments = ["check", "evals", *flags, "--base", base, "--blame"]
        results[name] = run_evalkit(provider, directory, *arguments)
    return results


def play_pull_request(provider, origin, branch, pull_request):
    """Open, check and merge a pull request.

    Returns:
        The results of its checks by order and kind, and the request count of its accept.
    """
    directory = clone_repository(origin, "main")
    path = directory / pull_request.path
    text, old_text, new_text = path.read_text(), pull_request.old_text, pull_request.new_text
    path.write_text(text.replace(old_text, new_text) if old_text else text + new_text)
    push_changes(directory, branch)
    checks = dict.fromkeys(ORDERS, run_checks(provider, origin, branch))
    accept_request_count = 0
    if pull_request.kind != NO_REQUEST:
        accept_request_count = run_evalkit(provider, directory, "accept", "evals")["request_count"]
        push_changes(directory, branch)
        checks["after accept"] = run_checks(provider, origin, branch)
    run_git(create_merge_commit(origin, branch), "push", "origin", "main")
    return checks, accept_request_count


def create_origin(provider, root):
    """Create a bare repository with the accepted suite. Return it and the accept's requests."""
    origin, directory = root / "origin.git", root / "initial"
    run_git(root, "init", "--bare", "--initial-branch", "main", origin)
    run_git(root, "clone", origin, directory)
    write_project(directory, CASE_COUNT)
    request_count = run_evalkit(provider, directory, "accept", "evals")["request_count"]
    push_changes(directory, "main")
    return origin, request_count


def print_results(pull_requests, request_counts, blocked_counts):
    """Print the requests by kind of change, and return whether they meet the target."""
    columns = [*(f"{name}, {order}" for order in ORDERS for name in CHECK_FLAGS), "accept"]
    print(f"\n| change | pull requests | {' | '.join(columns)} |\n|---|{'--:|' * 6}")
    for kind in KINDS:
        row = [sum(pull_request.kind == kind for pull_request in pull_requests)]
        row += [request_counts[kind, column] for column in columns]
        print(f"| {kind} | {' | '.join(f'{count:,}' for count in row)} |")
    totals = {column: sum(request_counts[kind, column] for kind in KINDS) for column in columns}
    print(f"| all | {len(pull_requests)} | {' | '.join(f'{n:,}' for n in totals.values())} |\n")
    ratios = {order: totals[f"affected, {order}"] / totals[f"plain, {order}"] for order in ORDERS}
    for order in sorted(ORDERS, key=ratios.get, reverse=True):
        print(
            f"Checked {order}: --affected sent {ratios[order]:.1%} of the plain checks' requests "
            f"(target: {MAX_REQUEST_RATIO:.1%}). {blocked_counts[f'affected, {order}']} --affected "
            f"and {blocked_counts[f'plain, {order}']} plain checks did not pass."
        )
    unneeded_count = request_counts[NO_REQUEST, f"affected, {ORDERS[0]}"]
    return max(ratios.values()) <= MAX_REQUEST_RATIO and not unneeded_count


def main():
    provider, pull_requests = start_provider(), list_pull_requests()
    request_counts, blocked_counts = Counter(), Counter()
    with tempfile.TemporaryDirectory() as root:
        origin, request_count = create_origin(provider, Path(root))
        print(f"The first accept of {CASE_COUNT} cases sent {request_count:,} requests.")
        for number, pull_request in enumerate(pull_requests, 1):
            checks, request_count = play_pull_request(provider, origin, f"pr{number}", pull_request)
            request_counts[pull_request.kind, "accept"] += request_count
            for order, results in checks.items():
                for name, result in results.items():
                    request_counts[pull_request.kind, f"{name}, {order}"] += result["request_count"]
                    blocked_counts[f"{name}, {order}"] += result["verdict"] != "pass"
            summaries = [
                f"{name} {result['request_count']} ({result['headline']})"
                for name, result in checks[ORDERS[0]].items()
            ]
            print(f"{number}. {pull_request.path}: {', '.join(summaries)}", flush=True)
    return 0 if print_results(pull_requests, request_counts, blocked_counts) else 1


if __name__ == "__main__":
    sys.exit(main())
