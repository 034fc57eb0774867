"""An Http task with `start_command` starts its server against the proxy, and stops it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from apps.sdk_helpers import build_echo_suite
from pipeline.helpers import (
    ConcurrencyRecorder,
    build_app_argv,
    find_free_port,
    list_traceparent_warnings,
    sum_spend_usd,
)
from provider import MockError, MockReply, get_user_text

import evalkit as ek

TIMEOUT_S = 20
USAGE = {"input_tokens": 500, "output_tokens": 100}
REQUEST_COST_USD = 0.001

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads process states from /proc")


def build_server_task(*flags, port=None, cwd=None):
    port = port or find_free_port()
    start_command = build_app_argv("serve", port, *flags)
    return ek.Http(f"http://127.0.0.1:{port}/answer", start_command=start_command, cwd=cwd)


def echo_with_fixed_usage(body):
    return MockReply(get_user_text(body), usage=USAGE)


def read_records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def is_running(pid):
    """Return whether the process exists and is not a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_server_and_child_exit(directory="."):
    pids = read_records(f"{directory}/pids.jsonl")
    deadline = time.monotonic() + 2  # signals are delivered asynchronously
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [is_running(pid) for pid in pids] == [False, False]


def test_server_is_started_in_cwd_awaited_and_stopped_with_its_children(provider):
    Path("app").mkdir()
    flags = ["--spawn-child", "--startup-delay-s=0.3", "--log-bytes=200000"]  # over a pipe's buffer
    run = build_echo_suite(2, build_server_task(*flags, cwd="app")).run()
    assert (run.pass_rate, run.totals["cost_usd"]) == (1, pytest.approx(provider.billed_usd))
    assert_server_and_child_exit("app")


def test_second_run_restarts_the_server_and_is_cached(provider):
    suite = build_echo_suite(2, build_server_task())
    assert [suite.run().pass_rate for _ in range(2)] == [1, 1]
    assert (len(provider.requests), len(read_records("pids.jsonl"))) == (2, 2)


def test_server_is_stopped_after_keyboard_interrupt(provider):
    def raise_interrupt(trial):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_echo_suite(20, build_server_task("--spawn-child")).run(on_trial=raise_interrupt)
    assert_server_and_child_exit()


@pytest.mark.parametrize(
    ("phase", "signal_name"), [("start-up", "SIGINT"), ("trial", "SIGINT"), ("trial", "SIGHUP")]
)
def test_server_is_stopped_after_a_signal(provider, phase, signal_name):
    signal_number = getattr(signal, signal_name)
    request_received, may_reply = threading.Event(), threading.Event()
    provider.reply_handler = lambda body: request_received.set() or may_reply.wait(TIMEOUT_S)
    port = find_free_port()
    flags = ["--spawn-child", "--warm-up"] if phase == "start-up" else ["--spawn-child"]
    task = {
        "http": f"http://127.0.0.1:{port}/answer",
        "start_command": build_app_argv("serve", port, *flags),
    }
    suite = {"cases": [{"input": "a", "expected": "a"}], "task": task, "scorers": ["exact"]}
    Path("app").mkdir()
    Path("app/suite.yaml").write_text(json.dumps(suite))
    with subprocess.Popen(
        [sys.executable, "-m", "evalkit", "run", "app"],
        # Children of a background test runner inherit SIG_IGN for the signal.
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    ) as process:
        try:
            assert request_received.wait(TIMEOUT_S)
            process.send_signal(signal_number)
            assert process.wait(TIMEOUT_S / 2) == 130
        finally:
            may_reply.set()
            process.kill()
    assert_server_and_child_exit("app")


def test_server_is_stopped_when_its_parent_is_killed(provider):
    port = find_free_port()
    argv = build_app_argv("serve", port, "--spawn-child")
    script = f"""
import os, evalkit as ek
task = ek.Http("http://127.0.0.1:{port}", start_command={argv})
ek.Suite([{{"input": "a"}}], task, [ek.regex(".")]).run(on_trial=lambda trial: os._exit(9))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert_server_and_child_exit()


def test_server_may_shut_down_after_its_wrapper_has_exited(provider):
    port = find_free_port()
    wrapper = [sys.executable, "-S", "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    start_command = [*wrapper, *build_app_argv("serve", port, "--slow-shutdown")]
    build_echo_suite(1, ek.Http(f"http://127.0.0.1:{port}", start_command=start_command)).run()
    assert Path("shutdown.txt").read_text() == "complete"


def test_crash_during_the_run_stops_it_and_quotes_the_servers_output(provider):
    suite = build_echo_suite(3, build_server_task("--crash-input=question 1"))
    with pytest.raises(ek.RunStopped, match=r"(?s)exited with 7 during the run.*out of memory"):
        suite.run()


def test_untraced_request_after_a_timeout_is_not_attributed_to_the_next_trial(provider):
    provider.reply_handler = ConcurrencyRecorder(get_user_text, delay_s=0.4)
    task = build_server_task("--slow-input=question 0")
    run = build_echo_suite(2, task, timeout_s=0.8).run()
    assert [trial.transcript for trial in run] == [[], [{"type": "text", "text": "question 1"}]]
    assert len(read_records("pids.jsonl")) == 2


def test_error_of_a_failing_command_starts_with_the_models_failure(provider):
    provider.set_replies(MockError(500, "the model is broken"))
    [trial] = build_echo_suite(1, ek.Command(build_app_argv("answer"))).run()
    assert trial.error.startswith("anthropic:claude-haiku-4-5 answered 500: the model is broken")


def test_long_error_output_keeps_its_start_and_its_end():
    script = "import sys; sys.exit('first line' + '.' * 9000 + 'last line')"
    [trial] = build_echo_suite(1, ek.Command([sys.executable, "-S", "-c", script])).run()
    assert re.fullmatch(r".*first line\.{,1000} … \.{,500}last line", trial.error)


def test_port_in_use_stops_the_run_before_the_server_starts(provider):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(ek.RunStopped, match=str(port)):
            build_echo_suite(1, build_server_task(port=port)).run()
    assert not Path("pids.jsonl").exists()


@pytest.mark.parametrize(("stream_name", "exit_code"), [("stdout", 0), ("stderr", 3)])
def test_early_server_exit_stops_the_run_and_quotes_its_output(provider, stream_name, exit_code):
    # The text is not in the command line, so a message that only quotes the command fails.
    text = f"'no database'.upper(), os.environ['ANTHROPIC_API_KEY'], file=sys.{stream_name}"
    script = f"import os, sys; print({text}); sys.exit({exit_code})"
    url = f"http://127.0.0.1:{find_free_port()}/answer"
    task = ek.Http(url, start_command=[sys.executable, "-S", "-c", script])
    with pytest.raises(ek.RunStopped, match="NO DATABASE") as exc_info:
        build_echo_suite(1, task).run()
    assert os.environ["ANTHROPIC_API_KEY"] not in str(exc_info.value)


def test_trials_become_concurrent_once_traceparent_is_forwarded(provider, caplog):
    provider.reply_handler = recorder = ConcurrencyRecorder(echo_with_fixed_usage, delay_s=0.2)
    run = build_echo_suite(6, build_server_task("--forward-traceparent")).run()
    assert recorder.in_flight_counts[:2] == [1, 1] and max(recorder.in_flight_counts) > 1
    assert all(trial.transcript == [{"type": "text", "text": trial.input}] for trial in run)
    assert run.trials.cost_usd.tolist() == pytest.approx([REQUEST_COST_USD] * 6)
    assert not list_traceparent_warnings(caplog)
    traceparents = [record["traceparent"] for record in read_records("requests.jsonl")]
    assert all(re.fullmatch(r"00-[0-9a-f]{32}-[0-9a-f]{16}-0[0-3]", text) for text in traceparents)
    assert len({text.split("-")[1] for text in traceparents}) == len(traceparents) == 6


def test_trials_run_one_at_a_time_with_a_warning_without_traceparent(provider, caplog):
    provider.reply_handler = recorder = ConcurrencyRecorder(echo_with_fixed_usage)
    run = build_echo_suite(4, build_server_task()).run(concurrency=4)
    assert recorder.in_flight_counts == [1] * 4
    assert all(trial.transcript == [{"type": "text", "text": trial.input}] for trial in run)
    assert run.trials.cost_usd.tolist() == pytest.approx([REQUEST_COST_USD] * 4)
    assert len(list_traceparent_warnings(caplog)) == 1


def test_untraced_request_during_concurrent_trials_repeats_them(provider, caplog):
    second_trial_started, untraced_request_received = threading.Event(), threading.Event()

    def overlap_trials(body):
        """Keep question 2 in progress until question 1 has sent its untraced request."""
        text = get_user_text(body)
        if text == "question 1":
            second_trial_started.wait(TIMEOUT_S)
        elif text == "question 2":
            second_trial_started.set()
            untraced_request_received.wait(2)
        elif text == "untraced":
            untraced_request_received.set()
        return echo_with_fixed_usage(body)

    provider.reply_handler = overlap_trials
    task = build_server_task("--forward-traceparent", "--untraced-input=question 1")
    run = build_echo_suite(3, task).run(cache=False)
    attempt_counts = Counter(record["input"] for record in read_records("requests.jsonl"))
    assert attempt_counts == {"question 0": 1, "question 1": 2, "question 2": 2}
    assert [[entry["text"] for entry in trial.transcript] for trial in run] == [
        ["question 0"],
        ["question 1", "untraced"],
        ["question 2"],
    ]
    assert run.trials.cost_usd.tolist() == pytest.approx([n * REQUEST_COST_USD for n in (1, 2, 1)])
    assert sum_spend_usd(run.totals) == pytest.approx(provider.billed_usd)
    assert (run.pass_rate, len(list_traceparent_warnings(caplog))) == (1, 1)


def test_request_at_server_start_up_counts_as_discarded(provider):
    provider.reply_handler = echo_with_fixed_usage
    run = build_echo_suite(2, build_server_task("--warm-up")).run()
    assert run.totals["discarded_usd"] == pytest.approx(REQUEST_COST_USD)
    assert run.trials.cost_usd.tolist() == pytest.approx([REQUEST_COST_USD] * 2)
    assert sum_spend_usd(run.totals) == pytest.approx(provider.billed_usd)


def test_request_at_server_start_up_is_held_to_the_budget(provider):
    with pytest.raises(ek.RunStopped, match="budget"):
        build_echo_suite(1, build_server_task("--warm-up")).run(budget_usd=0)
    assert not provider.requests
