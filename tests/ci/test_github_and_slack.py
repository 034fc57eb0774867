"""Tests for GitHub comments and Slack messages, using loopback servers."""

import json
from pathlib import Path

import pytest

import evalkit as ek
from evalkit.reporting.github import publish_summaries

PASSING_OUTPUTS = ["yes"] * 10
OTHER_USER = {"login": "someone", "type": "User"}


def make_error_summaries(reason):
    return [ek.Check.from_error("demo", reason).summary]


@pytest.mark.parametrize("user", [None, {"login": "release-account", "type": "User"}])
def test_own_comment_is_updated_and_copies_by_other_users_are_unchanged(github_server, user):
    github_server.user = user or github_server.user
    assert publish_summaries(make_error_summaries("First.")) == []
    own_comment = github_server.comments.pop()
    other_comments = [
        {"id": n, "user": OTHER_USER if n else None, "body": own_comment["body"]}
        for n in range(200)
    ]
    github_server.comments += [*map(dict, other_comments), own_comment | {"id": 200}]
    assert publish_summaries(make_error_summaries("Second.")) == []
    assert github_server.comments[:-1] == other_comments
    assert "Second." in github_server.comments[-1]["body"]
    assert "/o/r/actions/runs/5)" in github_server.comments[-1]["body"]
    assert github_server.summary_path.read_text(encoding="utf-8").count("### ") == 2


def test_each_job_has_a_comment_of_its_own(github_server, monkeypatch):
    publish_summaries(make_error_summaries("First."))
    monkeypatch.setenv("GITHUB_JOB", "other")
    publish_summaries(make_error_summaries("Second."))
    assert len(github_server.comments) == 2


@pytest.mark.parametrize("status", [401, 403, 404, 422, 500, 0, 307, 200])
def test_failed_comment_request_still_writes_the_summary_and_hides_the_token(
    github_server, start_server, status
):
    redirect_target = start_server(lambda request: (200, []))
    github_server.handler = lambda request: (
        status,
        "ghs_CANARY",
        {"location": redirect_target.url},
    )
    (warning,) = publish_summaries(make_error_summaries("Why."))
    assert warning.startswith("The comment was not posted") and "CANARY" not in warning
    assert "Why." in github_server.summary_path.read_text(encoding="utf-8")
    assert not redirect_target.requests


@pytest.mark.parametrize("token", ["", "ghs_CANARY\nx", "ghs_CANARYé"])
def test_an_unusable_token_is_reported_and_not_shown(github_server, monkeypatch, token):
    monkeypatch.setenv("GITHUB_TOKEN", token)
    (warning,) = publish_summaries(make_error_summaries("Why."))
    assert "CANARY" not in warning


def test_comment_is_posted_when_the_job_summary_is_unwritable(github_server):
    github_server.summary_path.mkdir()
    (warning,) = publish_summaries(make_error_summaries("Why."))
    assert "job summary" in warning and len(github_server.comments) == 1


def test_outside_a_pull_request_there_is_only_the_summary(github_server):
    github_server.event_path.write_text('{"schedule": "23 3 * * *"}')
    assert publish_summaries(make_error_summaries("Why.")) == []
    assert github_server.summary_path.exists() and not github_server.requests


def test_outside_github_nothing_is_posted():
    assert "not a GitHub Actions job" in publish_summaries(make_error_summaries("Why."))[0]


@pytest.mark.parametrize(("min_pass_rate", "exit_code"), [(0.5, 0), (1, 1)])
def test_read_only_token_does_not_change_the_exit_code(
    github_server, evalkit, min_pass_rate, exit_code
):
    Path("cases.csv").write_text("input,expected,out\na,yes,yes\nb,yes,no\n")
    Path("suite.yaml").write_text("{cases: cases.csv, task: {column: out}, scorers: [exact]}")
    default_handler = github_server.handler
    github_server.handler = lambda request: (
        default_handler(request) if request.method == "GET" else (403, {})
    )
    result = evalkit("check", ".", "--no-baseline", "--min-pass-rate", min_pass_rate, "--comment")
    assert result.exit_code == exit_code
    assert "pull-requests: write" in result.stderr
    assert "50.0%" in github_server.summary_path.read_text(encoding="utf-8")


def test_slack_trend_shows_comparable_runs_and_the_latest_verdict(run_check, slack_server, evalkit):
    for failure_count in (0, 1):
        run_check(None, ["no"] * failure_count + PASSING_OUTPUTS[failure_count:], min_pass_rate=0.8)
    cases = [{"id": key, "input": key, "expected": "yes"} for key in "ab"]
    ek.Suite(cases, lambda input: "no", ek.exact(), name="demo").run(only="a")
    run_check(None, ["no"] * 7 + PASSING_OUTPUTS[7:], min_pass_rate=0.8)
    run_check(None, PASSING_OUTPUTS, name="another", min_pass_rate=0.8)
    result = evalkit("notify")
    assert result.exit_code == 0 and "CANARY" not in result.output
    title, demo_text, another_text = (
        block["text"]["text"] for block in slack_server.requests[0].json["blocks"]
    )
    assert "did not pass" in title
    assert demo_text.startswith("demo: REGRESSED") and another_text.startswith("another: PASS")
    assert "-60.0 points from the result before" in demo_text
    assert "█▇▁ the last 3 runs" in demo_text and "min_pass_rate is 80%" in demo_text


def test_the_sparkline_marks_an_outage(run_check, slack_server, evalkit):
    erroring_suite = ek.Suite(
        [{"input": "q", "expected": "a"}], lambda input: 1 / 0, ek.exact(), name="demo"
    )
    run_check(None, PASSING_OUTPUTS)
    erroring_suite.run()
    evalkit("notify")
    run_check(None, ["no", *PASSING_OUTPUTS[1:]])
    evalkit("notify")
    outage_message, recovery_message = (
        json.dumps(request.json, ensure_ascii=False) for request in slack_server.requests
    )
    assert (
        "█✕ the last 2 runs" in outage_message
        and "did not pass" in outage_message
        and "points" not in outage_message
    )
    assert (
        "█✕▁ the last 3 runs" in recovery_message
        and "-10.0 points from the result before" in recovery_message
    )


def test_notify_reports_failure_when_the_check_stored_no_run(run_check, slack_server, evalkit):
    run_check(PASSING_OUTPUTS, PASSING_OUTPUTS)
    for arguments in (["demo"], ["--failed"], ["misspelt"]):
        evalkit("notify", *arguments)
    assert ["did not pass" in request.json["text"] for request in slack_server.requests] == [
        False,
        True,
        True,
    ]


def test_slack_gets_plain_text_within_its_limits(run_check, slack_server, evalkit):
    for n in range(14):
        name = f"<!channel> *a* & {n}"
        run_check(None, ["no"] * 5, name, lambda n: f"{'&' * 400}{n}", min_category_pass_rate=1)
    evalkit("notify")
    message = slack_server.requests[0].json
    texts = [block["text"] for block in message["blocks"]]
    assert {text["type"] for text in texts} == {"plain_text"}
    assert "<" not in json.dumps(message) and "&lt;!channel&gt; *a* &amp; 0" in texts[1]["text"]
    assert max(len(text["text"]) for text in texts) <= 3000
    assert texts[-1]["text"] == "Left out for space: 2 suites."


@pytest.mark.parametrize(
    ("statuses", "posted"), [([429, 200], True), ([429, 429], False), ([404], False), ([0], False)]
)
def test_slack_http_error_is_only_a_warning(slack_server, evalkit, statuses, posted):
    pending_statuses = list(statuses)
    slack_server.handler = lambda request: (
        pending_statuses.pop(0),
        request.path,
        {"retry-after": "0"},
    )
    result = evalkit("notify")
    assert result.exit_code == 0 and not pending_statuses
    assert ("Posted" in result.stdout, "not posted" in result.stderr) == (posted, not posted)
    assert "CANARY" not in result.output and slack_server.url not in result.output


@pytest.mark.parametrize(
    ("url", "expected_message"), [("", "is not set"), ("T0/CANARY", "not posted")]
)
def test_without_a_usable_webhook_nothing_is_posted(evalkit, monkeypatch, url, expected_message):
    monkeypatch.setenv("SLACK_WEBHOOK_URL", url)
    result = evalkit("notify")
    assert (
        result.exit_code == 0
        and expected_message in result.output
        and "CANARY" not in result.output
    )
