"""The click arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from evalkit.cli.output import JSON_PENDING_KEY
from evalkit.reporting import FILE_FORMATS

CommandT = TypeVar("CommandT", bound=Callable[..., Any])

PATH_TYPE = click.Path(path_type=Path)


def _combine_options(*options: Callable[[Any], Any]) -> Callable[[CommandT], CommandT]:
    """Combine option decorators into one, which lists them in this order in --help."""

    def apply_options(command: CommandT) -> CommandT:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


def _record_json_flag(context: click.Context, _parameter: click.Parameter, as_json: bool) -> bool:
    """Record --json in the context, so that a failure of the command is printed as JSON too."""
    context.meta[JSON_PENDING_KEY] = as_json
    return as_json


suite_argument = click.argument("suite_path", type=PATH_TYPE, metavar="SUITE")
run_argument = click.argument("run_id", metavar="RUN")
json_option = click.option(
    "--json", "as_json", is_flag=True, callback=_record_json_flag, help="Print JSON, on one line."
)
budget_option = click.option(
    "--budget-usd", type=click.FloatRange(0), help="Spending limit, in US dollars."
)
concurrency_option = click.option(
    "--concurrency", type=click.IntRange(1), help="Maximum number of trials in progress."
)
template_options = _combine_options(
    click.option("--template", type=PATH_TYPE, metavar="FILE", help="The report's notebook."),
    click.option(
        "--parameter", "-p", multiple=True, metavar="NAME=VALUE", help="A template parameter."
    ),
)
output_file_options = _combine_options(
    *(
        click.option(f"--{name}", type=PATH_TYPE, metavar="FILE", help=help_text)
        for name, help_text in FILE_FORMATS.items()
    )
)

_execution_options = _combine_options(
    click.option("--only", multiple=True, metavar="ID|COLUMN=VALUE", help="Run only these cases."),
    click.option("--scorers", multiple=True, metavar="NAME", help="Apply only these scorers."),
    click.option("--no-judges", is_flag=True, help="Skip judges, except on must_pass cases."),
    click.option("--repetitions", type=click.IntRange(1), help="Number of trials per case."),
    concurrency_option,
    budget_option,
    click.option("--dask", metavar="ADDRESS", help="Run the task on this Dask cluster."),
    json_option,
)
_stored_run_options = _combine_options(
    click.option("--id", help="Id of the new run. Default: a UUID."),
    click.option("--resume", metavar="ID", help="Run this run's unfinished and errored trials."),
    click.option(
        "--cache/--no-cache", default=None, help="Reuse model replies. Default: on for `run` only."
    ),
    click.option("--batch", is_flag=True, help="Use Message Batches: half price, within a day."),
)

# For `blame` and `mutate`, which have no run of their own to name or resume.
suite_options = _combine_options(
    click.option("--model", help="Override the suite's model."),
    click.option("--prompt", type=PATH_TYPE, metavar="FILE", help="Override the suite's prompt."),
    _execution_options,
)
# For `accept` and `check`.
gate_options = _combine_options(suite_options, _stored_run_options)
# For `run`, which accepts several models and prompts.
run_options = _combine_options(
    click.option(
        "--model", "models", multiple=True, help="Override the model. Repeat it to compare models."
    ),
    click.option(
        "--prompt",
        "prompts",
        multiple=True,
        type=PATH_TYPE,
        metavar="FILE",
        help="Override the prompt. Repeat it to compare prompts.",
    ),
    _execution_options,
    _stored_run_options,
)
