"""Time 2,000 of an app's own SDK calls with `watch_calls` on and off, on a loopback server.

Usage: python benchmarks/app_calls.py [LATENCY_SECONDS ...]

The help desk is the tests' app. For each case it makes a plain call, a tool loop of two calls and
a streamed call. The other app makes one short call, so the hook's relative overhead is highest.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import evalkit as ek

TESTS_DIRECTORY = Path(__file__).resolve().parent.parent / "tests"
sys.path += [str(TESTS_DIRECTORY), str(TESTS_DIRECTORY / "apps" / "helpdesk")]

CALL_COUNT = 2000
ROUND_COUNT = 7
HELPDESK_CALLS_PER_CASE = 4


def serve_replies(latency_s, url_queue):
    """Run the mock provider until the process ends. `latency_s` is a shared value."""
    from apps.conftest import generate_helpdesk_reply
    from provider import MockProvider

    def handle_request(body):
        time.sleep(latency_s.value)
        return generate_helpdesk_reply(body)

    provider = MockProvider()
    provider.reply_handler = handle_request
    url_queue.put(provider.url)
    time.sleep(10**6)


def call_model_once(input):
    from helpdesk import client

    messages = [{"role": "user", "content": input}]
    reply = client.messages.create(model="claude-haiku-5-5", max_tokens=500, messages=messages)
    return reply.content[0].text


def measure_run(app, case_count, watch_calls):
    """Return the wall and CPU seconds of one run.

    The cache is empty, so each reply is looked up, priced and stored.
    """
    cases = [{"input": f"Where is parcel {n}"} for n in range(case_count)]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["EVALKIT_HOME"] = directory
        suite = ek.Suite(cases, app, [ek.regex("orders|shipped")], watch_calls=watch_calls)
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        run = suite.run(progress=False)
        durations_s = time.perf_counter() - wall_start, time.process_time() - cpu_start
        assert run.pass_rate == 1 and bool(run.totals["cost_usd"]) == watch_calls
        return durations_s


def measure_overhead(app, case_count):
    """Time `app` with `watch_calls` off and on, and return a one-line summary.

    The overhead is computed per round, because the machine's speed drifts by more than it.
    """
    rounds = [
        (*measure_run(app, case_count, False), *measure_run(app, case_count, True))
        for _ in range(ROUND_COUNT)
    ]
    overheads = [on_s / off_s - 1 for off_s, _, on_s, _ in rounds]
    off_s, cpu_off_s, _, cpu_on_s = map(statistics.median, zip(*rounds, strict=True))
    overhead_range = f"{min(overheads):+.0%} to {max(overheads):+.0%}"
    return (
        f"{off_s:.1f} s off, {statistics.median(overheads):+.0%} on ({overhead_range}); "
        f"CPU {cpu_off_s / CALL_COUNT * 1000:.2f} and {cpu_on_s / CALL_COUNT * 1000:.2f} ms a call"
    )


def main():
    from provider import FAKE_API_KEY

    shared_latency_s = multiprocessing.Value("d", 0, lock=False)
    url_queue = multiprocessing.Queue()
    server_arguments = (shared_latency_s, url_queue)
    multiprocessing.Process(target=serve_replies, args=server_arguments, daemon=True).start()
    os.environ |= {"ANTHROPIC_BASE_URL": url_queue.get(), "ANTHROPIC_API_KEY": FAKE_API_KEY}
    from helpdesk import answer  # its client reads the environment at import

    apps = [
        ("help desk", answer, CALL_COUNT // HELPDESK_CALLS_PER_CASE),
        ("one call", call_model_once, CALL_COUNT),
    ]
    for latency_s in map(float, sys.argv[1:] or [0, 0.1]):
        shared_latency_s.value = latency_s
        for name, app, case_count in apps:
            summary = measure_overhead(app, case_count)
            print(f"{name}, {latency_s:g} s a reply: {summary}", flush=True)


if __name__ == "__main__":
    main()
