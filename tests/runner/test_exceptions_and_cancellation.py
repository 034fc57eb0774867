"""Unusual exceptions, cancellation races, and cost accounting when requests fail."""

import asyncio
import sys
import threading
from pathlib import Path

import pytest
from provider import MockError, MockProvider, get_user_text

import evalkit as ek

MODEL = "claude-sonnet-5-6"


def make_suite(case_count, task, scorers=None, **options):
    cases = [{"id": f"c{n}", "input": f"q{n}", "expected": f"q{n}"} for n in range(case_count)]
    return ek.Suite(cases, task, scorers or [ek.exact()], **options)


def echo_input(input):
    return input


class CustomBaseException(BaseException):
    """Not a subclass of `Exception`, like the exception that `pytest.fail` raises."""


@pytest.mark.parametrize("stage", ["task", "timed task", "scorer", "setup", "teardown"])
@pytest.mark.parametrize(
    "exception_type", [asyncio.CancelledError, CustomBaseException, SystemExit]
)
def test_any_exception_is_one_error_row(stage, exception_type):
    async def raise_on_q1(input):
        if input == "q1":
            raise exception_type
        return True if stage == "scorer" else input

    suite_options = {
        "task": {"task": raise_on_q1},
        "timed task": {"task": raise_on_q1, "timeout_s": 60},
        "scorer": {"task": echo_input, "scorers": [raise_on_q1]},
    }.get(stage, {"task": echo_input, stage: raise_on_q1})
    run = make_suite(3, **suite_options).run(concurrency=1)
    assert [trial.status for trial in run] == ["pass", "error", "pass"]
    assert exception_type.__name__ in list(run)[1].error


def test_an_exception_group_is_reported_by_its_members():
    async def raise_value_error():
        raise ValueError("no index")

    async def run_task_group(input):
        async with asyncio.TaskGroup() as group:
            group.create_task(raise_value_error())

    assert [trial.error for trial in make_suite(2, run_task_group).run()] == [
        "ValueError: no index"
    ] * 2


@pytest.mark.parametrize("exception_type", [asyncio.CancelledError, SystemExit])
def test_exception_from_on_trial_propagates_to_the_caller(exception_type):
    def on_trial(trial):
        raise exception_type

    with pytest.raises(exception_type):
        make_suite(3, echo_input).run(on_trial=on_trial, concurrency=1, id="r")
    assert len(list(ek.load_run("r"))) == 1


@pytest.mark.parametrize("scenario", ["swallowed", "teardown raises"])
def test_cancel_ends_the_run_even_if_user_code_suppresses_or_replaces_the_cancellation(scenario):
    started = threading.Event()

    async def wait_for_cancellation(input):
        started.set()
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            if scenario != "swallowed":
                raise
        return "a fallback"

    teardown = (lambda: 1 / 0) if scenario == "teardown raises" else None
    handle = make_suite(3, wait_for_cancellation, teardown=teardown).start(concurrency=1)
    started.wait()
    handle.cancel()
    assert list(handle.result()) == []


def test_cancel_lets_a_teardown_finish():
    started = threading.Event()
    finished = []

    async def run_slow_teardown():
        started.set()
        await asyncio.sleep(0.2)
        finished.append(True)

    handle = make_suite(1, echo_input, teardown=run_slow_teardown).start()
    started.wait()
    handle.cancel()
    handle.result()
    assert finished


def test_a_failing_teardown_does_not_hide_the_tasks_error():
    [trial] = make_suite(1, lambda input: {}[input], teardown=lambda: 1 / 0).run()
    assert "KeyError" in trial.error


def test_a_thread_that_outlives_its_run_sends_nothing(provider):
    prompt = ek.Prompt(MODEL)
    run_finished = threading.Event()
    task_finished = threading.Event()
    replies = []

    def call_prompt_after_run(input):
        run_finished.wait()
        try:
            replies.append(prompt(input))
        finally:
            task_finished.set()

    make_suite(1, call_prompt_after_run, timeout_s=0.05).run()
    run_finished.set()
    task_finished.wait()
    assert not replies and not provider.requests


def test_a_timeout_does_not_wait_for_a_commands_detached_child(monkeypatch):
    monkeypatch.setattr("evalkit.tasks.command._PROCESS_EXIT_TIMEOUT_S", 0.1)
    Path("child.py").write_text(
        "import os, time\n"
        "for _ in range(300):\n"
        "    time.sleep(0 if os.path.exists('leave') else 0.1)\n"
        "open('left', 'w')\n"
    )
    parent_script = (
        "import subprocess as s, sys; s.run([sys.executable, 'child.py'], start_new_session=1)"
    )
    [trial] = make_suite(1, ek.Command([sys.executable, "-c", parent_script]), timeout_s=0.5).run()
    assert "Timed out" in trial.error and not Path("left").exists()
    Path("leave").touch()


def test_an_http_tasks_retry_wait_is_outside_its_timeout(provider):
    provider.set_replies(MockError(429, headers={"retry-after-ms": "1300"}), "q0")
    task = ek.Http(f"{provider.url}/chat/completions", output="choices.0.message.content")
    [trial] = make_suite(1, task.with_overrides(None, "app"), timeout_s=1).run()
    assert (trial.status, trial.retries) == ("pass", 1)


def test_requests_that_time_out_count_against_the_budget(provider):
    release = threading.Event()
    provider.reply_handler = lambda body: release.wait() and "late"
    # Each request costs at most $0.01.
    task = ek.Prompt(MODEL, max_tokens=1000, price={"input": 0, "output": 10})
    with pytest.raises(ek.RunStopped, match="budget"):
        make_suite(8, task, timeout_s=0.1).run(budget_usd=0.0302)
    release.set()
    assert len(provider.requests) <= 3


def test_next_request_warms_the_prompt_cache_if_the_first_fails(provider):
    def handle_request(body):
        threading.Event().wait(0.1)
        return MockError(400) if get_user_text(body) == "q0" else get_user_text(body)

    provider.reply_handler = handle_request
    run = make_suite(8, ek.Prompt(MODEL, "Be exact. " * 500)).run()
    assert sum(bool(trial.cache_write_tokens) for trial in run) == 1


def test_a_missing_sdk_stops_the_run(provider, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(ek.RunStopped, match=r"\[openai\] extra"):
        make_suite(2, ek.Prompt("openai:local")).run()


def test_outage_while_polling_does_not_resubmit_the_batch(provider, monkeypatch):
    suite = make_suite(4, ek.Prompt(MODEL))
    with monkeypatch.context() as outage_patch:
        retry_headers = {"retry-after-ms": "1"}
        outage_patch.setattr(
            provider.RequestHandlerClass,
            "do_GET",
            lambda handler: handler.send({}, 503, retry_headers),
        )
        with pytest.raises(ek.RunStopped, match="batch"):
            suite.run(id="r", batch=True)
    assert suite.run(resume="r", batch=True).pass_rate == 1
    assert len(provider.batches) == 1


def test_externally_cancelled_batch_is_not_resubmitted(provider, monkeypatch):
    def iter_cancelled_results(self, batch_id):
        for request in self.batches[batch_id][0]:
            yield f'{{"custom_id": "{request["custom_id"]}", "result": {{"type": "canceled"}}}}'

    monkeypatch.setattr(MockProvider, "iter_batch_results", iter_cancelled_results)
    run = make_suite(3, ek.Prompt(MODEL)).run(batch=True)
    assert (run.totals["errors"], len(provider.batches)) == (2, 1)


def test_resumed_check_rejects_trials_of_a_different_task():
    passing_suite = make_suite(3, echo_input, gate={"baseline": False, "min_pass_rate": 1})
    passing_suite.check(id="r")
    with pytest.raises(ek.ConfigError, match="task changed"):
        passing_suite.variant("broken", task=lambda input: "wrong").check(resume="r")


def test_a_resumed_check_does_not_pass_on_cached_replies(provider):
    suite = make_suite(3, ek.Prompt(MODEL), gate={"baseline": False, "min_pass_rate": 1})
    suite.run()
    suite.run(id="cached")
    provider.set_replies("wrong")
    assert suite.check(resume="cached").verdict == "regressed"


def test_only_uuid_run_ids_can_be_loaded_by_prefix():
    suite = make_suite(1, echo_input)
    suite.run(id="job-42")
    with pytest.raises(ek.StoreError, match="no run 'job-4'"):
        ek.load_run("job-4")
    run = suite.run()
    assert ek.load_run(run.id[:8]).id == run.id


def test_check_exits_with_2_if_the_task_module_exits_on_import(evalkit):
    Path("app.py").write_text("import sys\nsys.exit(0)\n")
    Path("suite.yaml").write_text(
        "cases: [{input: a, expected: a}]\ntask: {function: 'app:main'}\nscorers: [exact]\n"
    )
    assert evalkit("check", "suite.yaml").exit_code == 2


def test_file_name_is_not_used_as_prompt_or_rubric_text():
    with pytest.raises(ek.ConfigError, match="system_file"):
        ek.Prompt(MODEL, "prompts/triage.md")
    Path("house style.md").write_text("Be warm.")
    assert ek.judge("house style.md").rubric.text == "Be warm."
    assert ek.judge("It cites README.md").rubric.text == "It cites README.md"
