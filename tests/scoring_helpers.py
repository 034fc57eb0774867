"""Helpers that apply one scorer to one output by running a single-case suite."""

import evalkit as ek


def run_scorer(scorer, output, **case):
    """Run `scorer` on one case whose task returns `output`, and return the trial."""
    [trial] = ek.Suite([{"input": "q", **case}], lambda: output, [scorer]).run()
    return trial


def is_passing(scorer, output, **case):
    """Return whether `scorer` passes `output`. Fail the test if the trial has an error."""
    trial = run_scorer(scorer, output, **case)
    assert trial.status != "error", trial.error
    return trial.status == "pass"
