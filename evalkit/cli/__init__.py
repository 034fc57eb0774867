"""The `evalkit` command. A subcommand's module is imported only when that subcommand is used."""

import functools
import gc
import importlib
import io
import signal
import sys
import traceback
import warnings
from typing import Any

import click

import evalkit
from evalkit._utils.redaction import format_error, register_dotenv_secrets, register_secrets
from evalkit._utils.units import format_usd
from evalkit.cli.output import (
    EXIT_CODE_INTERRUPTED,
    EXIT_CODE_INVALID,
    JSON_PENDING_KEY,
    print_diagnostic,
    print_json,
    print_line,
)
from evalkit.errors import EvalkitError
from evalkit.records.spend import Spend, track_spend

# Each subcommand's `module.function` in this package, in the order that --help lists them.
_COMMAND_PATHS = {
    "init": "init_command.init_project",
    "run": "run_command.run_suite",
    "accept": "gate_commands.accept_suite",
    "check": "gate_commands.check_suites",
    "compare": "compare_command.compare_runs",
    "runs": "history_commands.list_runs",
    "report": "report_commands.render_report",
    "blame": "gate_commands.blame_prompt_edits",
    "mutate": "gate_commands.mutate_prompt",
    "improve": "optimization_commands.improve_prompt",
    "generate": "optimization_commands.generate_cases",
    "label": "label_commands.label_outputs",
    "agreement": "label_commands.show_agreement",
    "rejudge": "label_commands.rejudge_labels",
    "lint": "case_commands.lint_cases",
    "add": "case_commands.add_cases",
    "sample": "case_commands.sample_log",
    "graduate": "case_commands.graduate_cases",
    "notify": "report_commands.notify_slack",
    "export": "history_commands.export_run",
    "prune": "history_commands.prune_store",
    "schema": "case_commands.print_schema",
}


class _LazyGroup(click.Group):
    """A group that imports its subcommands on demand, and converts exceptions to exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the names of the subcommands, without importing them."""
        return list(_COMMAND_PATHS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import and return a subcommand, or return None if `cmd_name` is unknown."""
        if cmd_name in _COMMAND_PATHS:
            return _import_command(cmd_name)
        # click suggests corrections for an unknown name from `self.commands`.
        self.commands = {name: _import_command(name) for name in _COMMAND_PATHS}
        return None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Resolve the subcommand, and reject a single-valued option that is repeated.

        By default, click would silently use the last value of `--model a --model b`.
        """
        name, command, command_args = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            command_context = click.Context(command, ctx, name)
            _, _, used_options = command.make_parser(command_context).parse_args(list(command_args))
            for option in used_options:
                if used_options.count(option) > 1 and option.nargs == 1 and not option.multiple:
                    message = f"{option.opts[0]} is given more than once."
                    raise click.UsageError(message, command_context)
        return name, command, command_args

    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand, and print what it spent, however it ends.

        An exception exits with 2 or 130, because 1 means a regression.
        """
        try:
            with warnings.catch_warnings(), track_spend() as spend:
                warnings.showwarning = _print_warning
                try:
                    return super().invoke(ctx)
                finally:
                    _print_spend(spend)
        except KeyboardInterrupt as interrupt:
            hint = getattr(interrupt, "__notes__", ["`evalkit runs` lists them."])[-1]
            message = f"Finished trials are saved. {hint}"
            level, exit_code = "interrupted", EXIT_CODE_INTERRUPTED
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            register_secrets()
            is_expected = isinstance(error, EvalkitError)
            message = format_error(error) if is_expected else traceback.format_exc()
            level, exit_code = "error", EXIT_CODE_INVALID
        print_diagnostic(message, level)
        if ctx.meta.get(JSON_PENDING_KEY):
            print_json({"error": message, "spent_usd": spend.usd})
        raise click.exceptions.Exit(exit_code)


def _print_spend(spend: Spend) -> None:
    """Print a command's total spend to stderr, unless it paid for no model call."""
    if spend.usd == 0 and not spend.maybe_billed_usd:
        return
    amounts = [format_usd(spend.priced_usd)] if spend.priced_usd or spend.usd == 0 else []
    if spend.has_unpriced_calls:
        amounts.append("an unknown amount on calls that have no price")
    if spend.maybe_billed_usd:
        amounts.append(f"up to {format_usd(spend.maybe_billed_usd)} on requests that got no reply")
    print_line(f"In total, this command spent {', and '.join(amounts)}.", err=True)


@functools.cache
def _import_command(name: str) -> click.Command:
    """Import the subcommand with this name."""
    module_name, function_name = _COMMAND_PATHS[name].split(".")
    module = importlib.import_module(f"{__name__}.{module_name}")
    # Collecting the library's objects at exit is a quarter of a short command's time. Freeze them
    # before any user code is loaded, whose finalizers must still run.
    gc.freeze()
    command: click.Command = getattr(module, function_name)
    return command


def _print_warning(message: Warning | str, *_args: Any, **_kwargs: Any) -> None:
    """Print a warning without its source location. This replaces `warnings.showwarning`."""
    print_diagnostic(str(message), "warning")


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(evalkit.__version__, prog_name="evalkit")
def cli() -> None:
    """Test prompts like code.

    SUITE is a YAML file, or a directory that contains suite.yaml. The exit code is 0 for a pass, 1
    for a regression, 2 when no decision is possible or the baseline is outdated, and 130 after
    Ctrl-C.
    """
    register_dotenv_secrets()


def main() -> None:
    """Configure the process's streams, signals and garbage collector, and run the command line."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # an emoji must not crash a cp1252 terminal
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # CI cancels a job with SIGTERM
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)  # so that an app's server stops
    gc.set_threshold(100_000, 100)  # a command allocates many objects and frees few
    cli()
