import asyncio
import json
import os
import sys
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import evalkit as ek

CASE = {"id": "a", "input": "hi", "expected": "HI", "plan": "pro"}


def run_trial(task, case=CASE, **options):
    [trial] = ek.Suite([case], task, [ek.exact()], **options).run()
    return trial


async def to_uppercase(text):
    return text.upper()


class UppercaseTask:
    async def __call__(self, input, **other_columns):
        return input.upper() + "".join(other_columns)


@pytest.mark.parametrize(
    "task",
    [
        to_uppercase,
        UppercaseTask(),
        str.upper,
        lambda text="": text.upper(),
        lambda plan, question: question.upper() * (plan == "pro"),
        lambda input, tier="x": to_uppercase(input),
        partial(lambda plan, input: input.upper() + plan, plan=""),
    ],
)
def test_parameters_are_filled_by_name(task):
    assert run_trial(task).status == "pass"


def test_an_unmatched_parameter_is_an_error():
    with pytest.raises(ek.ConfigError, match="Did you mean 'plan'"):
        run_trial(lambda input, pan: input)


def test_prompt_and_model_are_injected_and_can_be_varied():
    task = ek.Function(lambda input, prompt, model: prompt + model, prompt="H", model="O")
    suite = ek.Suite([CASE | {"prompt": "column"}], task, [ek.exact()])
    assert suite.run().trials.output.item() == "HO"
    assert suite.variant("other", model="I").run().pass_rate == 1
    with pytest.raises(ek.ConfigError, match="no `model` parameter"):
        ek.Suite([CASE], to_uppercase, [ek.exact()]).variant("other", model="claude-haiku-5-5")


def test_task_cannot_mutate_the_case():
    def append_message(input):
        input.append({"role": "assistant", "content": "x"})
        return len(input)

    cases = [{"input": [{"role": "user", "content": "a"}], "expected": 2}]
    assert (
        ek.Suite(cases, append_message, [ek.exact()], vote="all").run(repetitions=3).pass_rate == 1
    )


@pytest.mark.parametrize("timeout_s", [None, 30])
@pytest.mark.parametrize(
    "task", [lambda: None, lambda: sys.exit(3), lambda: next(iter([])), lambda: object()]
)
def test_task_without_a_usable_result_is_an_error_row(task, timeout_s):
    assert run_trial(task, timeout_s=timeout_s).status == "error"


def test_a_blank_recorded_cell_is_an_empty_output():
    Path("c.csv").write_text("input,expected,answer\na,b,\n")
    [trial] = ek.Suite("c.csv", ek.Recorded("Answer"), [ek.exact()]).run()
    assert (trial.status, trial.output) == ("fail", "")


def test_hooks_surround_the_task_and_scorers_on_one_thread():
    steps = []

    def record_step(name, result=None):
        steps.append((name, threading.get_ident()))
        return result

    suite = ek.Suite(
        [CASE],
        lambda fixture: record_step("task", fixture),
        [lambda output, fixture: record_step("score", output == fixture == "pro")],
        setup=lambda plan: record_step("set up", plan),
        teardown=lambda fixture: record_step(f"tear down {fixture}"),
    )
    assert suite.run(on_trial=lambda trial: steps.append(("told", steps[0][1]))).pass_rate == 1
    assert [name for name, _ in steps] == ["set up", "task", "score", "tear down pro", "told"]
    assert len({thread_id for _, thread_id in steps}) == 1


@pytest.mark.parametrize("blocks", [True, False])
def test_a_hung_task_times_out_and_is_torn_down(blocks):
    release = threading.Event()
    torn_down = []
    task = (lambda: release.wait(60)) if blocks else (lambda: asyncio.sleep(60))
    trial = run_trial(task, timeout_s=0.05, teardown=lambda id: torn_down.append(id))
    release.set()
    assert (trial.error, torn_down) == ("Timed out after 0.05 s.", ["a"])


def test_failed_teardown_is_an_error():
    assert "ZeroDivisionError" in run_trial(to_uppercase, teardown=lambda: 1 / 0).error


@pytest.fixture
def app_server():
    """Yield a loopback server that records requests and responds from its `replies` list."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.requests.append((body, self.headers))
            server.request_paths.append(self.path)
            status, reply = server.replies.pop(0)
            self.send_response(status)
            self.send_header("retry-after", "0")
            self.send_header("location", "/elsewhere")
            self.end_headers()
            self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}/answer"
        server.request_paths = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_http_sends_only_its_columns_and_reads_reported_usage(app_server, monkeypatch):
    monkeypatch.setenv("APP_AUTH", "hunter2-hunter2")
    usage = {"input_tokens": 1000, "output_tokens": 100}
    app_server.replies = [
        (503, ""),
        (200, {"output": "HI", "usage": usage, "model": "claude-haiku-4-5"}),
    ]
    trial = run_trial(ek.Http(app_server.url, headers={"Authorization": "Bearer ${APP_AUTH}"}))
    assert (trial.status, trial.cost_usd, trial.retries) == ("pass", pytest.approx(0.0015), 1)
    body, headers = app_server.requests[0]
    assert (body, headers["authorization"]) == ({"input": "hi"}, "Bearer hunter2-hunter2")
    assert headers["x-evalkit-run-id"] == trial.run_id


@pytest.mark.parametrize(
    ("reply", "output", "status"),
    [
        ((200, "HI\n"), None, "pass"),
        ((200, {"data": [{"text": "HI"}]}), "data.0.text", "pass"),
        ((200, {"data": []}), "data.0.text", "error"),
        ((500, "HI"), None, "error"),
        ((307, "HI"), None, "error"),
    ],
)
def test_http_response_determines_the_trial_status(app_server, reply, output, status):
    app_server.replies = [reply]
    assert run_trial(ek.Http(app_server.url, output=output)).status == status
    assert len(app_server.requests) == 1


def test_http_credentials_come_from_the_environment_and_are_never_echoed(app_server, monkeypatch):
    for value, message in [("Bearer abc", "as a variable"), ("${APP_AUTH}", "variable APP_AUTH")]:
        with pytest.raises(ek.ConfigError, match=message):
            run_trial(ek.Http(app_server.url, headers={"Authorization": value}))
    monkeypatch.setenv("APP_AUTH", "hunter2-hunter2")
    app_server.replies = [(401, "bad token hunter2-hunter2")]
    with pytest.raises(ek.RunStopped, match=r"bad token \[redacted\]"):
        run_trial(ek.Http(app_server.url, headers={"Authorization": "${APP_AUTH}"}))


def test_http_goes_through_the_environments_proxy(app_server, provider, monkeypatch):
    """`app_server` acts as the proxy, so its request path is the absolute URL."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(
        "HTTP_PROXY", f"http://me:hunter2-hunter2@127.0.0.1:{app_server.server_port}"
    )
    app_server.replies = [(200, "by proxy")]
    provider.routes["/answer"] = lambda body: "direct"
    task = ek.Http(f"{provider.url}/answer")
    assert (run_trial(task).output, app_server.request_paths) == ("by proxy", [task.url])
    assert app_server.requests[0][1]["proxy-authorization"].startswith("Basic ")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert run_trial(task).output == "direct"


def make_python_command(code):
    return ek.Command([sys.executable, "-c", f"import json, sys, time; {code}"])


def test_a_command_gets_case_text_as_data():
    text = "$(touch pwned); `touch pwned` é" * 10_000
    task = make_python_command(
        "print(json.dumps({'output': json.load(sys.stdin)['input'], 'usage': {'cost_usd': 0.25}}))"
    )
    trial = run_trial(task, {"input": text, "expected": text})
    assert (trial.status, trial.cost_usd) == ("pass", 0.25)
    assert not Path("pwned").exists()


def test_failing_command_error_includes_the_exit_code_and_stderr():
    assert run_trial(make_python_command("sys.exit('no database')")).error.endswith(
        "exited with 1. no database"
    )
    with pytest.raises(ek.ConfigError, match="not found"):
        run_trial(ek.Command(["no-such-program"]))


def test_a_command_runs_on_a_loop_that_cannot_start_subprocesses():
    class NoSubprocessEventLoop(asyncio.SelectorEventLoop):
        """Behaves like the event loop of ipykernel 6 on Windows."""

        async def subprocess_exec(self, *arguments, **options):
            raise NotImplementedError

    suite = ek.Suite([CASE], make_python_command("print('HI')"), [ek.exact()])
    with asyncio.Runner(loop_factory=NoSubprocessEventLoop) as runner:
        assert runner.run(suite.arun()).pass_rate == 1


def test_command_that_exceeds_the_output_limit_is_stopped():
    assert (
        "over the limit" in run_trial(make_python_command("\nwhile True: print('x' * 2**20)")).error
    )


def test_a_command_that_times_out_is_killed():
    trial = run_trial(make_python_command("time.sleep(0.5); open('survived', 'w')"), timeout_s=0.1)
    time.sleep(0.8)
    assert "Timed out" in trial.error
    assert not Path("survived").exists()
