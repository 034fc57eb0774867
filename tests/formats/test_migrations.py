"""Migration changes only what it must, and loading still rejects corrupt data."""

import gzip
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import evalkit as ek

SAMPLE_DIRECTORY = Path(__file__).parent


def get_store_version():
    with closing(sqlite3.connect(Path(os.environ["EVALKIT_HOME"], "store.sqlite"))) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


@pytest.mark.parametrize(("sample", "version"), [("v1/own", 1), ("v2/own", 2)])
def test_a_store_is_upgraded_by_a_write_and_not_by_a_read(open_sample, sample, version):
    suite = open_sample(sample)
    trials = ek.load_report("blocked").run.trials
    ek.list_runs()
    assert get_store_version() == version
    suite.run()
    assert get_store_version() == 3
    assert ek.load_run("blocked").trials.equals(trials)


def test_report_data_of_an_attempt_without_a_parent_loads():
    report = ek.load_report(SAMPLE_DIRECTORY / "v2/attempts/holdout.report.json.gz")
    attempt = report.run.record.attempt
    assert (attempt.number, attempt.cases, attempt.parent) == (1, "holdout", 0)


def test_report_data_with_such_an_attempt_in_its_history_loads():
    report = ek.load_report(SAMPLE_DIRECTORY / "v2/attempts/history.report.json.gz")
    assert report.history.variant.tolist()[0] == "attempt 1: all"


def test_an_invalid_trial_in_report_data_is_named():
    content = json.loads(
        gzip.decompress((SAMPLE_DIRECTORY / "v2/own/own.report.json.gz").read_bytes())
    )
    content["report"]["run"]["trials"][1]["status"] = "bogus"
    Path("bad.report.json.gz").write_bytes(gzip.compress(json.dumps(content).encode()))
    with pytest.raises(ek.DataError, match=r"bad.report.json.gz.*run.trials.1: status"):
        ek.load_report("bad.report.json.gz")
