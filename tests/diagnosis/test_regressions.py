"""`explain_fall` names every blocked or persisting regression, the current one first."""

import pytest
from bs4 import BeautifulSoup
from reporting.sample_suites import build_replay_suite

import evalkit as ek


class NightlySuite:
    """A suite whose outputs can change between runs while its task stays the same."""

    def __init__(self, case_count=100, **options):
        self.outputs = {}
        replies = [lambda index=index: self.outputs.get(index, "ok") for index in range(case_count)]
        self.suite = build_replay_suite(replies, **options)

    def check(self, wrong=(), errored=()):
        self.outputs = dict.fromkeys(wrong, "wrong") | dict.fromkeys(errored, OSError("down"))
        return self.suite.check()

    def run(self, wrong=()):
        self.outputs = dict.fromkeys(wrong, "wrong")
        return self.suite.run(cache=False)


def list_regressions():
    regression = ek.explain_fall(ek.list_runs())
    return [(each.after.id, each.is_current) for each in (regression, *regression.others)]


@pytest.fixture
def nightly():
    nightly = NightlySuite()
    nightly.suite.accept()
    return nightly


def test_blocked_check_with_many_errors_is_a_regression(nightly):
    passing_check = nightly.check()
    blocked_check = nightly.check(wrong=range(20), errored=range(94, 100))
    assert blocked_check.verdict == "regressed" and "errored" in ek.list_runs().gap.iloc[-1]
    regression = ek.explain_fall(ek.list_runs())
    assert (regression.before.id, regression.after.id) == (
        passing_check.run.id,
        blocked_check.run.id,
    )
    assert "on 94 shared cases" in regression.headline


def test_blocked_drop_of_a_score_is_a_regression():
    def warmth(output):
        return 0.2 if output == "curt" else 0.9

    scorer = ek.scorer(warmth, better="higher")
    nightly = NightlySuite(30, scorers=[scorer], gate={"max_score_drop": {"warmth": 0.1}})
    nightly.suite.accept()
    nightly.outputs = dict.fromkeys(range(30), "curt")
    blocked_check = nightly.suite.check()
    assert (blocked_check.verdict, blocked_check.run.pass_rate) == ("regressed", 1)
    nightly.suite.check()
    assert list_regressions() == [(blocked_check.run.id, True)]
    assert "warmth" in repr(ek.explain_fall(ek.list_runs()))
    nightly.check()
    assert list_regressions() == [(blocked_check.run.id, False)]


@pytest.mark.parametrize("method", ["check", "run"])
def test_persisting_drop_comes_before_a_larger_one_that_was_reverted(nightly, method):
    for wrong in ([], range(40), range(40), [], range(50, 62), range(50, 62)):
        getattr(nightly, method)(wrong)
    run_ids = ek.list_runs().run_id.tolist()[1:]
    assert list_regressions() == [(run_ids[4], True), (run_ids[1], False)]
    regression = ek.explain_fall(ek.list_runs())
    for text in (repr(regression), BeautifulSoup(regression._repr_html_(), "html.parser").text):
        positions = [
            text.index(part) for part in ("88.0%", "regression persists", "60.0%", "had recovered")
        ]
        assert positions == sorted(positions)
    assert regression.plot().data and len(regression.comparison.cases) == 100


def test_persisting_drop_comes_before_a_later_one_that_was_reverted(nightly):
    runs = [nightly.run(wrong) for wrong in (range(12), range(50), range(12))]
    assert list_regressions() == [(runs[0].id, True), (runs[1].id, False)]


def test_remainder_of_a_partly_reverted_drop_persists(nightly):
    runs = [nightly.run(wrong) for wrong in (range(50), range(12))]
    assert list_regressions() == [(runs[1].id, True), (runs[0].id, False)]


def test_drop_that_a_run_showed_before_a_check_blocked_it_is_named_once(nightly):
    first_run = nightly.run(range(20))
    nightly.check(range(20))
    assert list_regressions() == [(first_run.id, True)]
    assert "Blocked by the gate" in repr(ek.explain_fall(ek.list_runs()))


def test_history_that_begins_with_a_blocked_check_is_compared_with_the_baseline():
    nightly = NightlySuite()
    with ek.scratch_store():
        nightly.suite.accept()
    blocked_check = nightly.check(range(20))
    regression = ek.explain_fall(ek.list_runs())
    assert (regression.before, regression.after.id) == (None, blocked_check.run.id)
    assert (regression.comparison.cases.change == "broken").sum() == 20
    assert "against the baseline" in regression._repr_html_()
