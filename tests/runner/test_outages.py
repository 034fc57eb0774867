"""Provider outages, rate limits and 403 responses, and accounting for failed requests."""

import sys
import threading

import pytest
from provider import MockError, MockRawResponse, MockReply, TokenRateLimiter, get_user_text

import evalkit as ek
from evalkit.runner.launch import Launcher

MODEL = "claude-sonnet-5-6"
MAX_ONE_CENT_OPTIONS = {"max_tokens": 1000, "price": {"input": 0, "output": 10}}


def make_suite(case_count, task=None, scorers=None, **options):
    cases = [{"id": f"c{n}", "input": f"q{n}", "expected": f"q{n}"} for n in range(case_count)]
    return ek.Suite(cases, task or ek.Prompt(MODEL), scorers or [ek.exact()], **options)


@pytest.fixture
def outage_timeout_30s(monkeypatch):
    """Set the outage timeout, and therefore the probe interval, to a tenth of the default."""
    monkeypatch.setenv("EVALKIT_OUTAGE_WAIT_S", "30")


class SimulatedOutage:
    """A reply handler that simulates a provider outage.

    After `successes_before_outage` replies it returns `failure` for every request, until it has
    received `probe_count` probes while `runner` is paused.
    """

    def __init__(self, runner, failure, successes_before_outage, probe_count=3):
        self.runner = runner
        self.failure = failure
        self.remaining_successes = successes_before_outage
        self.probe_count = probe_count
        self.failure_count = 0
        self.statuses = []
        self.lock = threading.Lock()

    def __call__(self, body):
        with self.lock:
            self.remaining_successes -= 1
            if self.remaining_successes >= 0 or len(self.statuses) >= self.probe_count:
                return get_user_text(body)
            outage_status = self.runner.outage_status
            if outage_status and outage_status.waited_s >= 0.1 * 2 ** len(self.statuses):
                self.statuses.append(outage_status)
            self.failure_count += 1
            return self.failure


@pytest.mark.parametrize(
    ("failure", "successes_before_outage", "options"),
    [
        (MockError(529), 20, {}),
        (MockError(529), 0, {"concurrency": 1}),
        (MockError(500), 20, {"concurrency": 8}),
        (MockError(503), 20, {"budget_usd": 10}),
    ],
)
def test_run_pauses_until_an_outage_ends(
    provider, outage_timeout_30s, capsys, failure, successes_before_outage, options
):
    runner = Launcher(make_suite(80).plan, options).create_runner()
    provider.reply_handler = outage = SimulatedOutage(
        runner, failure, successes_before_outage, probe_count=2
    )
    assert [trial.status for trial in runner.run().trials] == ["pass"] * 80
    assert outage.failure_count < 80
    assert (outage.statuses[-1].status, runner.outage_status) == (failure.status, None)
    assert f"Waiting for {MODEL} (status {failure.status})" in capsys.readouterr().err


def test_terminal_shows_the_outage_status_instead_of_the_progress_bar(
    provider, outage_timeout_30s, capsys, monkeypatch
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    runner = Launcher(make_suite(20).plan, {}).create_runner()
    provider.reply_handler = SimulatedOutage(
        runner, MockError(529), successes_before_outage=0, probe_count=2
    )
    runner.run()
    assert f"\r0/20 Waiting for {MODEL} (status 529)" in capsys.readouterr().err


def test_outage_longer_than_the_timeout_produces_resumable_errors(provider, monkeypatch):
    monkeypatch.setenv("EVALKIT_OUTAGE_WAIT_S", "0.2")
    provider.set_replies(MockError(529))
    run = make_suite(60).run()
    assert all("gave up after waiting 0.2 s" in trial.error for trial in run)
    assert len(provider.requests) < 60 * 2
    provider.reply_handler = get_user_text
    assert make_suite(60).run(resume=run.id).pass_rate == 1


def test_server_errors_for_a_few_cases_are_not_treated_as_an_outage(provider, outage_timeout_30s):
    provider.reply_handler = lambda body: (
        MockError(500) if get_user_text(body) > "q6" else get_user_text(body)
    )
    errors = [trial.error for trial in make_suite(10).run() if trial.error]
    assert len(errors) == 3
    assert all("gave up after 8 tries" in error for error in errors)


def test_invalid_outage_timeout_is_rejected(monkeypatch):
    monkeypatch.setenv("EVALKIT_OUTAGE_WAIT_S", "long")
    with pytest.raises(ek.ConfigError, match="EVALKIT_OUTAGE_WAIT_S"):
        make_suite(2).run()


@pytest.mark.parametrize("concurrency", [1, None])
@pytest.mark.parametrize("forbidden_input", ["q0", "q9"])
def test_a_403_for_one_case_is_one_error_row(provider, forbidden_input, concurrency):
    provider.reply_handler = lambda body: (
        MockError(403) if get_user_text(body) == forbidden_input else get_user_text(body)
    )
    for _ in ("fresh", "with the rest cached"):
        run = make_suite(10).run(concurrency=concurrency)
        assert [trial.input for trial in run if trial.status != "pass"] == [forbidden_input]


@pytest.mark.parametrize("case_count", [2, 300])
def test_403_for_every_case_stops_the_run(provider, case_count):
    provider.set_replies(MockError(403))
    with pytest.raises(ek.RunStopped, match="Check ANTHROPIC_API_KEY"):
        make_suite(case_count).run()
    assert len(provider.requests) <= 40


def test_moderation_403_does_not_stop_the_run(provider):
    provider.set_replies(MockError(403, "Your input was flagged by moderation"))
    assert make_suite(12).run().totals["errors"] == 12


def test_the_default_max_tokens_does_not_use_up_openais_rate_limit(provider):
    provider.token_rate_limiter = TokenRateLimiter(500_000)
    assert make_suite(175, ek.Prompt("openai:gpt-5")).run().pass_rate == 1
    requested_token_count = sum(
        request.get("max_completion_tokens", 0) for request in provider.requests
    )
    assert (provider.token_rate_limiter.rejected_count, requested_token_count < 500_000) == (
        0,
        True,
    )


@pytest.mark.parametrize(
    ("tokens_per_minute", "prompt_options", "options"),
    [
        (500_000, {"max_tokens": 8192}, {}),
        (500_000, {}, {"budget_usd": 5}),
        (30_000_000, {}, {}),
    ],
)
def test_max_tokens_is_sent_if_explicit_budgeted_or_well_within_the_rate_limit(
    provider, tokens_per_minute, prompt_options, options
):
    provider.token_rate_limiter = TokenRateLimiter(tokens_per_minute)
    make_suite(3, ek.Prompt("openai:gpt-5", **prompt_options)).run(concurrency=1, **options)
    assert [request["max_completion_tokens"] for request in provider.requests] == [8192] * 3


def test_explicit_max_tokens_counts_against_openais_token_rate_limit(provider):
    provider.token_rate_limiter = limiter = TokenRateLimiter(6_000_000)
    limiter.level = 40_000
    assert make_suite(40, ek.Prompt("openai:gpt-5", max_tokens=2000)).run().pass_rate == 1
    assert limiter.rejected_count <= 12


@pytest.mark.parametrize("failure_mode", ["times out", "is dropped", "meets a gateway's timeout"])
def test_each_possibly_billed_attempt_is_reserved_and_counted(provider, failure_mode):
    release = threading.Event()
    fail_request = {"times out": release.wait, "is dropped": lambda: MockError(0)}.get(
        failure_mode, lambda: MockError(504)
    )
    provider.reply_handler = lambda body: fail_request()
    task = ek.Prompt(
        MODEL,
        params={"timeout": 0.2 if failure_mode == "times out" else 60},
        **MAX_ONE_CENT_OPTIONS,
    )
    with pytest.raises(ek.RunStopped, match=r"up to \$0.0200 on requests that got no reply"):
        make_suite(1, task).run(budget_usd=0.0201, id="r")
    release.set()
    totals = ek.load_run("r").totals
    assert len(provider.requests) == totals["maybe_billed_requests"] == 2
    assert totals["maybe_billed_usd"] == pytest.approx(0.02)


def test_cancel_records_the_cost_of_in_flight_requests_and_discarded_replies(provider):
    judge_requests = threading.Semaphore(0)
    release = threading.Event()

    def handle_request(body):
        if "output_config" not in body:
            return MockReply("a", usage={"input_tokens": 1, "output_tokens": 100})
        judge_requests.release()
        return release.wait()

    provider.reply_handler = handle_request
    judge = ek.judge("Fine.", **MAX_ONE_CENT_OPTIONS)
    handle = make_suite(9, ek.Prompt(MODEL, **MAX_ONE_CENT_OPTIONS), [judge]).start(concurrency=3)
    assert all(judge_requests.acquire(timeout=60) for _ in range(3))
    handle.cancel()
    for totals in (handle.result().totals, ek.load_run(handle.id).totals):
        assert (totals["trials"], totals["maybe_billed_requests"]) == (0, 3)
        assert (totals["maybe_billed_usd"], totals["discarded_usd"]) == pytest.approx((0.03, 0.003))
    release.set()


@pytest.mark.parametrize(
    ("failure", "maybe_billed"), [(MockError(400), 0), (MockRawResponse({"unheard": "of"}), 2)]
)
@pytest.mark.parametrize("inside_a_function", [False, True])
def test_trials_whose_calls_all_failed_have_no_latency(
    provider, failure, maybe_billed, inside_a_function
):
    provider.set_replies(failure)
    prompt = ek.Prompt(MODEL)
    totals = (
        make_suite(2, (lambda input: prompt(input)) if inside_a_function else prompt).run().totals
    )
    assert (totals["failed_requests"], totals["maybe_billed_requests"]) == (2, maybe_billed)
    assert totals["p50_latency_s"] is None
