"""An invalid option is a ConfigError that names it, raised before any trial runs."""

import pytest

import evalkit as ek


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": 3}, "resume must be a run's id, not 3"),
        ({"cache": "no"}, "cache must be True or False, not 'no'"),
        ({"executor": 2}, "executor must be a concurrent.futures.Executor, not 2"),
        ({"on_trial": "print"}, "on_trial must be a function"),
        ({"scorers": [ek.exact()]}, "no scorer named <scorer exact>"),
    ],
)
def test_a_run_option_of_the_wrong_type_is_rejected(options, message):
    suite = ek.Suite([{"input": "a", "expected": "a"}], lambda input: input, ek.exact())
    with pytest.raises(ek.ConfigError, match=message):
        suite.run(**options)
    assert ek.list_runs().empty


def test_an_unknown_scorer_option_is_rejected():
    with pytest.raises(ek.ConfigError, match="contains has no option 'case_sensitive'"):
        ek.contains("a", case_sensitive=True)
