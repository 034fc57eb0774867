"""A command's model requests go through a loopback proxy, with a token for each trial."""

import json
import re
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from apps.sdk_helpers import OPENAI_MODEL, build_echo_suite, build_request_body
from pipeline.helpers import build_app_argv, find_free_port
from pipeline.python_app import open_response, post_json
from provider import FAKE_API_KEY, MockError, MockReply

import evalkit as ek

TIMEOUT_S = 20
MESSAGE_REQUEST = build_request_body("hello", max_tokens=100)


class PausedRun:
    """A background run whose command pauses, so that a test can send the trial's requests."""

    def __init__(self, listener, case_count=1, cwd=None, **suite_options):
        task = ek.Command(build_app_argv("pause", listener.getsockname()[1]), cwd=cwd)
        self._listener = listener
        self.handle = build_echo_suite(case_count, task, **suite_options).start(concurrency=1)

    @contextmanager
    def enter_trial(self):
        """Yield the next trial's Anthropic and OpenAI base URLs. The trial ends on exit."""
        with self._listener.accept()[0] as connection, connection.makefile() as reader:
            base_urls = json.loads(reader.readline())
            yield base_urls["ANTHROPIC_BASE_URL"], base_urls["OPENAI_BASE_URL"]

    def wait_for_run(self):
        return self.handle.result(TIMEOUT_S)


@pytest.fixture
def start_run(provider):
    """A function that starts a `PausedRun`, and takes its options."""
    paused_runs = []

    def start(**options):
        paused_runs.append(PausedRun(listener, **options))
        return paused_runs[-1]

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TIMEOUT_S)
        yield start
    for paused_run in paused_runs:
        paused_run.handle.cancel()


def get_status(url):
    with open_response(url, MESSAGE_REQUEST) as response:
        return response.status


def test_each_trial_gets_its_own_token_and_the_proxy_stops_with_the_run(start_run):
    paused_run = start_run(case_count=2)
    tokens = set()
    for _ in range(2):
        with paused_run.enter_trial() as (anthropic_url, openai_url):
            match = re.fullmatch(r"http://127\.0\.0\.1:(\d+)/([\w-]{20,})/anthropic", anthropic_url)
            assert match, anthropic_url
            assert openai_url == anthropic_url.removesuffix("anthropic") + "openai"
            tokens.add(match[2])
    assert (paused_run.wait_for_run().pass_rate, len(tokens)) == (1, 2)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(match[1])))


def test_each_api_is_forwarded_priced_and_transcribed(provider, start_run):
    paused_run = start_run()
    with paused_run.enter_trial() as (anthropic_url, openai_url):
        post_json(f"{anthropic_url}/v1/messages?beta=true", build_request_body("a", max_tokens=9))
        post_json(f"{anthropic_url}/messages", build_request_body("b", max_tokens=9))
        post_json(f"{openai_url}/chat/completions", build_request_body("c", OPENAI_MODEL))
        messages = build_request_body("d")["messages"]
        post_json(f"{openai_url}/responses", {"model": OPENAI_MODEL, "input": messages})
    [trial] = paused_run.wait_for_run()
    assert provider.request_paths == [
        "/v1/messages?beta=true",
        "/v1/messages",
        "/v1/chat/completions",
        "/v1/responses",
    ]
    assert {headers["host"] for headers in provider.request_headers} == {
        provider.url.removeprefix("http://")
    }
    assert [entry["text"] for entry in trial.transcript] == ["a", "b", "c", "d"]
    assert trial.cost_usd == pytest.approx(provider.billed_usd)


@pytest.mark.parametrize("is_exported", [False, True])
def test_upstream_is_the_exported_variable_or_else_the_one_in_dotenv(
    provider, start_run, monkeypatch, is_exported
):
    # If the default upstream were chosen by mistake, the request would end at this closed port.
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{find_free_port()}")
    Path("app").mkdir()
    Path("app/.env").write_text(f'ANTHROPIC_BASE_URL="{provider.url}/from-dotenv"\n')
    if not is_exported:
        monkeypatch.delenv("ANTHROPIC_BASE_URL")
    paused_run = start_run(cwd="app")
    with paused_run.enter_trial() as (anthropic_url, _):
        post_json(f"{anthropic_url}/v1/messages", MESSAGE_REQUEST)
    assert paused_run.wait_for_run().totals["cost_usd"] == pytest.approx(provider.billed_usd)
    assert provider.request_paths == ["/v1/messages" if is_exported else "/from-dotenv/v1/messages"]


def test_wrong_or_expired_token_gives_404_and_is_not_forwarded(provider, start_run):
    paused_run = start_run(case_count=2)
    with paused_run.enter_trial() as (expired_url, _):
        pass
    with paused_run.enter_trial() as (anthropic_url, _):
        origin, token, _ = anthropic_url.rsplit("/", 2)
        base_urls = [
            expired_url,
            f"{origin}/{token[:-1]}/anthropic",
            f"{origin}/anthropic",
            f"{origin}/{token}/unknown-provider",
        ]
        assert [get_status(f"{url}/v1/messages") for url in base_urls] == [404] * 4
    assert paused_run.wait_for_run().pass_rate == 1
    assert not provider.requests


def test_path_with_a_parent_segment_is_not_forwarded(provider, start_run):
    paused_run = start_run()
    with paused_run.enter_trial() as (_, openai_url):
        paths = ["../other", "chat/../../other", "%2e%2e/other", "..%2fother"]
        assert [get_status(f"{openai_url}/{path}") for path in paths] == [404] * 4
    paused_run.wait_for_run()
    assert not provider.requests


def test_non_model_requests_pass_through_and_are_not_cached(provider, start_run):
    provider.routes["/v1/messages/count_tokens"] = lambda _: {"input_tokens": 3}
    for _ in range(2):
        paused_run = start_run()
        with paused_run.enter_trial() as (anthropic_url, _):
            token_count = post_json(f"{anthropic_url}/v1/messages/count_tokens", MESSAGE_REQUEST)
            post_json(f"{anthropic_url}/v1/messages", MESSAGE_REQUEST)
        totals = paused_run.wait_for_run().totals
        assert json.loads(token_count) == {"input_tokens": 3}
        assert totals["cost_usd"] == pytest.approx(provider.billed_usd)
        assert totals["partial_trials"] == 0
    assert len(provider.requests) == 3


def test_stream_reaches_the_command_as_it_arrives(provider, start_run):
    first_line_received = threading.Event()
    wait_results = []
    provider.set_replies(
        MockReply(
            "word " * 30,
            on_stream_midpoint=lambda: wait_results.append(first_line_received.wait(5)),
        )
    )
    paused_run = start_run()
    with (
        paused_run.enter_trial() as (anthropic_url, _),
        open_response(f"{anthropic_url}/messages", MESSAGE_REQUEST | {"stream": True}) as response,
    ):
        next(line for line in response if b"text_delta" in line)
        first_line_received.set()
        assert response.headers["content-type"].startswith("text/event-stream")
        assert b"message_stop" in response.read()
    assert paused_run.wait_for_run().totals["cost_usd"] == pytest.approx(provider.billed_usd)
    assert wait_results == [True]


def test_headers_are_forwarded_in_both_directions_and_not_stored(provider, start_run):
    provider.set_replies(MockReply(headers={"x-from-server": "server-canary"}))
    request_headers = {"x-tenant": "client-canary"}
    paused_run = start_run()
    with (
        paused_run.enter_trial() as (anthropic_url, _),
        open_response(f"{anthropic_url}/messages", MESSAGE_REQUEST, request_headers) as response,
    ):
        response.read()
    assert paused_run.wait_for_run().totals["cost_usd"] == pytest.approx(provider.billed_usd)
    assert provider.request_headers[0]["x-tenant"] == "client-canary"
    assert response.headers["x-from-server"] == "server-canary"
    store_files = [path for path in Path(".evalkit").rglob("*") if path.is_file()]
    store_bytes = b"".join(path.read_bytes() for path in store_files)
    assert b"question 0" in store_bytes
    for value in ("-canary", FAKE_API_KEY, anthropic_url.split("/")[-2]):
        assert value.encode() not in store_bytes


@pytest.mark.parametrize(("status_code", "expected_status"), [(400, "pass"), (500, "error")])
def test_provider_error_reaches_the_command(provider, start_run, status_code, expected_status):
    provider.set_replies(MockError(status_code, "From the provider"))
    paused_run = start_run()
    with (
        paused_run.enter_trial() as (anthropic_url, _),
        pytest.raises(RuntimeError, match=f"Status {status_code}.*From the provider"),
    ):
        post_json(f"{anthropic_url}/messages", MESSAGE_REQUEST)
    [trial] = paused_run.wait_for_run()
    assert (trial.status, len(provider.requests)) == (expected_status, 1)


def test_rejected_credentials_stop_the_run(provider):
    provider.set_replies(MockError(401))
    with pytest.raises(ek.RunStopped, match="401"):
        build_echo_suite(1, ek.Command(build_app_argv("answer"))).run()


def test_watch_calls_false_leaves_the_variables_unchanged(provider, start_run):
    paused_run = start_run(watch_calls=False)
    with paused_run.enter_trial() as base_urls:
        assert base_urls == (provider.url, f"{provider.url}/v1")
    assert paused_run.wait_for_run().totals["cost_usd"] is None
