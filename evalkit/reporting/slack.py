"""The Slack message about the trend of stored runs, and its delivery to a webhook."""

import html
import time
from collections.abc import Sequence
from typing import Any

import httpx2

from evalkit._utils.text import format_count, truncate_line
from evalkit._utils.units import format_percent, format_points
from evalkit.gate.stored_checks import load_decision
from evalkit.records.run import StoredRun
from evalkit.reporting.github import format_publish_error, get_workflow_run_url
from evalkit.reporting.summary import Summary
from evalkit.storage.history import filter_comparable_runs, format_gap_reason, list_stored_runs
from evalkit.storage.store import Store

_MAX_BLOCK_CHARS = 3_000  # Slack's limit
_MAX_SUITES = 12  # at one block each, they stay under Slack's 40,000 characters per message
_MAX_REASONS = 3
_MAX_SPARKLINE_RUNS = 14
_MIN_SPARKLINE_SPAN = 0.1  # a narrower scale would exaggerate noise
_SPARKLINE_BARS = "▁▂▃▄▅▆▇█"
_NO_RESULT_SYMBOL = "✕"
_REQUEST_TIMEOUT_S = 20
_MAX_RETRY_DELAY_S = 30
_HINTS_BY_STATUS_CODE = dict.fromkeys((403, 404, 410), "Check SLACK_WEBHOOK_URL.")


def format_trend_message(suites: Sequence[str] = (), failed: bool = False) -> list[str]:
    """Format the message as a title followed by one paragraph per suite, failing suites first.

    Args:
        suites: Names of the suites to include. Default: every suite that has a stored run.
        failed: Whether the title reports a failure even if no stored run shows one.
    """
    runs_by_suite: dict[str, list[StoredRun]] = {name: [] for name in suites}
    for stored in list_stored_runs():
        is_run_or_check = stored.verdict or stored.run.purpose in ("run", "check")
        if is_run_or_check and (not suites or stored.run.suite in suites):
            runs_by_suite.setdefault(stored.run.suite, []).append(stored)
    failing_names = {
        name for name, runs in runs_by_suite.items() if not (runs and _is_successful(runs[-1]))
    }
    names = sorted(runs_by_suite, key=lambda name: (name not in failing_names, name))
    paragraphs = [_format_suite(name, runs_by_suite[name]) for name in names[:_MAX_SUITES]]
    if omitted_names := names[_MAX_SUITES:]:
        paragraphs.append(f"Left out for space: {format_count(len(omitted_names), 'suite')}.")
    title = "evalkit: the latest check did not pass" if failed or failing_names else "evalkit"
    return [title, *(paragraphs or ["No runs are stored."])]


def _is_successful(stored: StoredRun) -> bool:
    """Return whether a check passed, or a run without a verdict finished with few errors."""
    return stored.verdict == "pass" if stored.verdict else not format_gap_reason(stored)


def _format_suite(suite_name: str, runs: list[StoredRun]) -> str:
    """Format the result of the last of `runs`, with a sparkline of the comparable ones."""
    if not runs:
        return f"{truncate_line(suite_name)}: no runs are stored."
    last_run = runs[-1].run
    summary = _load_summary(last_run.id)
    verdict = (summary.verdict or "not gated").upper()
    start_time = last_run.started[:16].replace("T", " ")
    pass_rates = [
        None if format_gap_reason(stored) else stored.totals["pass_rate"]
        for stored in filter_comparable_runs(last_run, runs)
    ]
    bullets = [reason.sentence for reason in summary.reasons[:_MAX_REASONS]]
    if omitted_reasons := summary.reasons[_MAX_REASONS:]:
        bullets.append(f"and {format_count(len(omitted_reasons), 'more reason')}")
    bullets += [caveat.sentence for caveat in summary.caveats]
    bullets += summary.next_steps + summary.case_change_notes
    lines = [
        f"{truncate_line(suite_name)}: {verdict} in its last stored run, {start_time} UTC",
        summary.headline,
        *(f"{metric.name}: {metric.value} ({metric.detail})" for metric in summary.metrics),
        _format_sparkline(pass_rates[-_MAX_SPARKLINE_RUNS:]),
        *(f"• {bullet}" for bullet in bullets),
    ]
    return "\n".join(truncate_line(line, 300) for line in lines if line)


def _load_summary(run_id: str) -> Summary:
    """Load the summary of a stored run, with the gate's decision if it has one."""
    if decision := load_decision(run_id):
        return Summary.from_decision(decision)
    with Store() as store:
        return Summary(store.load_run(run_id))


def _format_sparkline(pass_rates: list[float | None]) -> str:
    """Format pass rates as a sparkline with a caption. None is a run without a result.

    The result is "" if there are fewer than two runs, or none has a result.
    """
    measured_rates = [rate for rate in pass_rates if rate is not None]
    if len(pass_rates) < 2 or not measured_rates:
        return ""
    minimum, maximum = min(measured_rates), max(measured_rates)
    step = max(maximum - minimum, _MIN_SPARKLINE_SPAN) / (len(_SPARKLINE_BARS) - 1)
    sparkline = "".join(
        _NO_RESULT_SYMBOL if rate is None else _SPARKLINE_BARS[-1 - round((maximum - rate) / step)]
        for rate in pass_rates
    )
    text = (
        f"{sparkline} the last {len(pass_rates)} runs, "
        f"between {format_percent(minimum)} and {format_percent(maximum)}"
    )
    if pass_rates[-1] is not None and len(measured_rates) > 1:
        change = measured_rates[-1] - measured_rates[-2]
        text += f"; {format_points(change)} points from the result before"
    if None in pass_rates:
        text += f"; {_NO_RESULT_SYMBOL} is a run that stopped or had many errors"
    return text


def post_message(webhook_url: str, title: str, *paragraphs: str) -> str | None:
    """Post a message to a Slack webhook, and retry once if it is rate limited.

    Returns:
        None on success. Otherwise, an error message that never contains the secret `webhook_url`.
    """
    blocks = [_build_text_block("header", title)]
    blocks += [_build_text_block("section", paragraph) for paragraph in paragraphs]
    if run_url := get_workflow_run_url():
        link = {"type": "mrkdwn", "text": f"<{run_url}|Log and full report>"}
        blocks.append({"type": "section", "text": link})
    payload = {"text": title, "blocks": blocks}
    try:
        response = httpx2.post(webhook_url, json=payload, timeout=_REQUEST_TIMEOUT_S)
        if response.status_code == 429:
            time.sleep(min(float(response.headers.get("retry-after", 1)), _MAX_RETRY_DELAY_S))
            response = httpx2.post(webhook_url, json=payload, timeout=_REQUEST_TIMEOUT_S)
        response.raise_for_status()
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        return f"The trend was not posted: {format_publish_error(error, _HINTS_BY_STATUS_CODE)}"
    return None


def _build_text_block(block_type: str, text: str) -> dict[str, Any]:
    """Build a Block Kit block of plain text, in which Slack parses no mention, link or emoji."""
    escaped_text = html.escape(text, quote=False)[:_MAX_BLOCK_CHARS]
    return {
        "type": block_type,
        "text": {"type": "plain_text", "text": escaped_text, "emoji": False},
    }
