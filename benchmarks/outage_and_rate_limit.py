"""Time a run through an outage, and under OpenAI's token limit, against the loopback server.

Usage: python benchmarks/outage_and_rate_limit.py
"""

import os
import sys
import tempfile
import time
from contextlib import chdir
from importlib import import_module
from pathlib import Path

import evalkit as ek

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from provider import FAKE_API_KEY, MockError, MockProvider, TokenRateLimiter, get_user_text

CASE_COUNT = 175
LATENCY_S = 0.5
OUTAGE_S = 60
TOKENS_PER_MINUTE = 500_000


def measure_run(task):
    """Run the cases through `task`, and return the pass count and duration as text."""
    cases = [{"input": f"q{n}", "expected": f"q{n}"} for n in range(CASE_COUNT)]
    start_time = time.monotonic()
    totals = ek.Suite(cases, task, [ek.exact()]).run(cache=False).totals
    return f"{totals['passed']} of {CASE_COUNT} passed in {time.monotonic() - start_time:.1f} s"


def echo_with_latency(body):
    time.sleep(LATENCY_S)
    return get_user_text(body)


def measure_outage(server, start_index):
    """Time a run in which the server returns 529 for `OUTAGE_S`, after `start_index` requests."""
    arrival_times = []
    rejection_times = []

    def handle_request(body):
        arrival_time = time.monotonic()
        arrival_times.append(arrival_time)
        has_started = len(arrival_times) > start_index
        if has_started and arrival_time - arrival_times[start_index] < OUTAGE_S:
            rejection_times.append(arrival_time)
            return MockError(529, "Overloaded", headers={})
        return echo_with_latency(body)

    server.reply_handler = handle_request
    result = measure_run(ek.Prompt("claude-haiku-5-5", base_url=server.url))
    print(
        f"529 for {OUTAGE_S} s after {start_index} requests: {result}, "
        f"{len(rejection_times)} sent during the outage"
    )


def measure_token_limit(server, **prompt_options):
    """Time a run against a server that enforces `TOKENS_PER_MINUTE`."""
    server.reply_handler = echo_with_latency
    server.token_rate_limiter = TokenRateLimiter(TOKENS_PER_MINUTE)
    result = measure_run(ek.Prompt("openai:gpt-5", base_url=f"{server.url}/v1", **prompt_options))
    rejected_count = server.token_rate_limiter.rejected_count
    print(
        f"{TOKENS_PER_MINUTE:,} tokens a minute, {prompt_options}: {result}, "
        f"{rejected_count} rejected"
    )


def main():
    with tempfile.TemporaryDirectory() as directory, chdir(directory), MockProvider() as server:
        os.environ.update(
            EVALKIT_HOME=directory, ANTHROPIC_API_KEY=FAKE_API_KEY, OPENAI_API_KEY=FAKE_API_KEY
        )
        measure_outage(server, start_index=CASE_COUNT // 2)
        import_module("openai")  # so that the next measurement excludes the import
        measure_token_limit(server, max_tokens=256)
        measure_token_limit(server)


if __name__ == "__main__":
    main()
