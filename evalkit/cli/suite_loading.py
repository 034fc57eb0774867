"""Conversion of a command's SUITE argument and flags into a `Suite` and its run options."""

import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from evalkit._utils.placeholder_keys import use_placeholder_keys
from evalkit.errors import ConfigError, RunStopped
from evalkit.suite.importer import local_module_paths
from evalkit.suite.suite import Suite


@contextmanager
def open_suite(path: Path, flags: dict[str, Any]) -> Iterator[tuple[Suite, Any]]:
    """Load a suite, and convert a command's flags into keyword arguments for its methods.

    Inside the block, stdout is redirected to stderr, so that what the user's code prints does not
    mix with the results. A RunStopped from the block gains a hint about --resume.

    Yields:
        The suite with --model and --prompt applied, and the keyword arguments.
    """
    options = {name: value for name, value in flags.items() if value not in (None, ())}
    for name in options.keys() & {"only", "scorers"}:
        options[name] = [term for value in options[name] for term in _split_filter_terms(value)]
    if options.pop("no_judges", False):
        options["judges"] = False
    prompt_path = options.pop("prompt", None)
    model = options.pop("model", None)
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        # An app may create its client on import, which needs a key even if it is only replayed.
        with use_placeholder_keys(path.resolve()) if options.get("affected") else nullcontext():
            suite = create_suite_variant(Suite.load(path), prompt_path, model)
        if dask_address := options.pop("dask", None):
            options["executor"] = stack.enter_context(_open_dask_executor(dask_address))
        try:
            yield suite, options
        except RunStopped as error:
            raise RunStopped(f"{error}{format_resume_hint(error.run_id)}") from None


def format_resume_hint(run_id: str | None) -> str:
    """Return the line to append to an error message, or an empty string if `run_id` is None."""
    return f"\nTo run what is left: --resume {run_id}" if run_id else ""


def create_suite_variant(
    suite: Suite, prompt_path: Path | None, model: str | None, name_by_path: bool = False
) -> Suite:
    """Return a variant named "PROMPT on MODEL", or `suite` itself if both are None.

    PROMPT is the stem of `prompt_path`, or the whole path if `name_by_path` is set.
    """
    name_parts = []
    if prompt_path:
        name_parts.append(prompt_path.as_posix() if name_by_path else prompt_path.stem)
    if model:
        name_parts.append(model)
    if not name_parts:
        return suite
    return suite.variant(" on ".join(name_parts), prompt=prompt_path, model=model)


def _split_filter_terms(value: str) -> list[str]:
    """Split on commas, so that `category=a,b` becomes `category=a` and `category=b`."""
    terms = []
    column_prefix = ""
    for term in map(str.strip, value.split(",")):
        if "=" in term:
            column_prefix = term.partition("=")[0] + "="
            terms.append(term)
        else:
            terms.append(column_prefix + term)
    return terms


@contextmanager
def _open_dask_executor(address: str) -> Iterator[Executor]:
    """Connect to a Dask scheduler, upload the suite's local modules, and yield an executor."""
    try:
        from distributed import Client

        client: Any = Client(address)  # type: ignore[no-untyped-call]
    except ImportError as error:
        raise ConfigError("--dask needs evalkit's [dask] extra.") from error
    except (OSError, ValueError) as error:
        raise ConfigError(f"No Dask scheduler answered: {error}") from error
    with client:
        for source_path in local_module_paths.values():  # dependencies come first
            if source_path.is_file():
                client.upload_file(str(source_path))
        yield client.get_executor(pure=False)
