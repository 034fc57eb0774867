"""The `compare` command, which compares stored runs."""

import click

from evalkit.cli.options import json_option
from evalkit.cli.output import print_json
from evalkit.cli.terminal import print_comparison
from evalkit.results.comparison import compare


@click.command("compare")
@click.argument("before")
@click.argument("after", nargs=-1, required=True)
@json_option
def compare_runs(before: str, after: tuple[str, ...], as_json: bool) -> None:
    """Compare stored runs, by id or by a prefix of a UUID."""
    comparison = compare(before, *after)
    if as_json:
        print_json(comparison.to_dict())
    else:
        print_comparison(comparison)
