"""Commands that publish stored runs: report and notify."""

import json
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from evalkit.cli.options import PATH_TYPE, template_options
from evalkit.cli.output import print_diagnostic, print_line
from evalkit.errors import ConfigError
from evalkit.reporting.report_writer import load_and_write_report
from evalkit.results.report import load_report_data


@click.command("report")
@click.argument("source", required=False, metavar="[RUN|SUITE|DATA]")
@click.option(
    "--out",
    "output_directory",
    type=PATH_TYPE,
    default="reports",
    show_default=True,
    metavar="DIR",
    help="Output directory.",
)
@template_options
def render_report(
    source: str | None, output_directory: Path, template: Path | None, parameter: tuple[str, ...]
) -> None:
    """Render a stored check or run as HTML, by default the latest.

    Give a run's id, a suite's name or path, or the .report.json.gz file of an earlier report.
    Nothing is run again.
    """
    report_path = load_and_write_report(
        partial(load_report_data, source),
        output_directory,
        template=template,
        parameters=parse_template_parameters(parameter),
    )
    print_line(f"Report: {report_path}")


@click.command("notify")
@click.argument("suite_names", nargs=-1, metavar="[NAME]...")
@click.option("--failed", is_flag=True, help="Report a failed check, even if it stored no run.")
def notify_slack(suite_names: tuple[str, ...], failed: bool) -> None:
    """Post the trend of stored runs to the Slack webhook in SLACK_WEBHOOK_URL."""
    from evalkit.reporting.slack import format_trend_message, post_message

    message_parts = format_trend_message(suite_names, failed)
    print_line("\n\n".join(message_parts) + "\n")
    webhook_url = os.environ.get("SLACK_WEBHOOK_URL", "").strip()
    if not webhook_url:
        print_line("SLACK_WEBHOOK_URL is not set, so nothing was posted.")
    elif error_message := post_message(webhook_url, *message_parts):
        print_diagnostic(error_message, "warning")
    else:
        print_line("Posted to Slack.")


def parse_template_parameters(assignments: tuple[str, ...]) -> dict[str, Any]:
    """Parse NAME=VALUE strings into a dict.

    A value is parsed as JSON, or as Python's True or False. It stays a string if that fails or
    would change its spelling, as for 007 or 1.10.
    """
    parameters: dict[str, Any] = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        if not (separator and name.isidentifier()):
            raise ConfigError(f"A parameter is NAME=VALUE, not {assignment!r}.")
        parameters[name] = text
        with suppress(ValueError):
            value = json.loads({"True": "true", "False": "false"}.get(text, text))
            if not isinstance(value, float) or repr(value) == text:
                parameters[name] = value
    return parameters
