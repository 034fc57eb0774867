"""Long texts are deduplicated in memory and on disk, and are restored in full."""

import gc
import gzip
import os
import random
import sqlite3
import weakref
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.reporting.report_data import build_report_data, write_report_data
from evalkit.storage.long_texts import MIN_LONG_TEXT_CHARS, LongTextExtractor, restore_long_texts

OUTPUT_CHARS = 50_000
CASES = [{"id": f"c{n}", "input": str(n), "expected_regex": "^Essay"} for n in range(20)]
REFERENCE_LOOKALIKE = "\0evalkit-text:" + "0" * 32


def generate_essay(input):
    return f"Essay é {random.Random(input).randbytes(OUTPUT_CHARS // 2).hex()}"


def measure_stored_copies():
    """Return the size of the store as a multiple of the total size of the outputs."""
    stored_bytes = sum(path.stat().st_size for path in Path(os.environ["EVALKIT_HOME"]).iterdir())
    return stored_bytes / (OUTPUT_CHARS * len(CASES))


def test_runs_checks_and_cached_replies_store_an_output_once(provider):
    provider.reply_handler = lambda body: generate_essay(body["messages"][0]["content"])
    suite = ek.Suite(CASES, ek.Prompt("claude-haiku-5-5"), [ek.regex()])
    first_run = suite.run()
    suite.accept()
    check = suite.check()
    assert 1 < measure_stored_copies() < 1.5
    expected = [generate_essay(case["input"]) for case in CASES]
    assert ek.load_run(first_run.id).trials.output.tolist() == expected
    assert ek.load_report(check.run.id).check.comparison.cases.after_output.tolist() == expected
    cached_trials = suite.run().trials
    assert cached_trials.cached.all() and cached_trials.output.tolist() == expected


def test_equal_outputs_share_their_memory():
    run = ek.Suite(CASES, generate_essay, [ek.regex()]).run(repetitions=3)
    trials = [*run.record.trials, *ek.load_run(run.id).record.trials]
    assert len({id(trial.output) for trial in trials}) == len(CASES)


def test_report_data_stores_an_output_once_and_restores_it_in_full():
    suite = ek.Suite(CASES, generate_essay, [ek.regex()])
    path = Path("long.report.json.gz")
    suite.accept()
    check = suite.check(repetitions=2)
    write_report_data(build_report_data(check.run.record, check.decision), path)
    lines = gzip.decompress(path.read_bytes()).splitlines(keepends=True)
    assert sum(map(len, lines)) < 1.2 * OUTPUT_CHARS * len(CASES)
    assert ek.load_report(path).run.trials.output.equals(check.run.trials.output)
    path.write_bytes(gzip.compress(b"".join(lines[:-1])))
    with pytest.raises(ek.DataError, match="a long text is missing"):
        ek.load_report(path)


def test_prune_deletes_only_unreferenced_texts():
    old_run = ek.Suite(CASES, generate_essay, [ek.regex()]).run()
    recent_run = ek.Suite(CASES[:5], generate_essay, [ek.regex()]).run()
    with (
        closing(sqlite3.connect(Path(os.environ["EVALKIT_HOME"], "store.sqlite"))) as connection,
        connection,
    ):
        connection.execute("UPDATE runs SET started = '2001' WHERE id = ?", [old_run.id])
    ek.prune(1)
    assert measure_stored_copies() < 0.5
    assert ek.load_run(recent_run.id).trials.output.equals(recent_run.trials.output)


def test_an_output_that_looks_like_a_reference_is_only_text():
    run = ek.Suite(CASES[:1], lambda: REFERENCE_LOOKALIKE, [ek.regex()]).run()
    assert ek.load_run(run.id).record.trials[0].output == REFERENCE_LOOKALIKE


TEXT_STRATEGY = st.builds(
    lambda prefix, length: prefix + "x" * length,
    st.text(max_size=3) | st.just(REFERENCE_LOOKALIKE) | st.just("\ud800"),
    st.sampled_from([0, MIN_LONG_TEXT_CHARS - 1, MIN_LONG_TEXT_CHARS]),
)
NESTED_DATA_STRATEGY = st.recursive(
    TEXT_STRATEGY | st.none() | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=8,
)


@given(NESTED_DATA_STRATEGY)
def test_extracting_and_restoring_long_texts_round_trips(value):
    extractor = LongTextExtractor()
    value_with_references = extractor.extract_texts(value)
    assert "x" * MIN_LONG_TEXT_CHARS not in repr(value_with_references)
    assert (
        restore_long_texts(
            value_with_references, {key: text for text, key in extractor.keys_by_text.items()}.get
        )
        == value
    )


def test_unreferenced_run_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        record_ref = weakref.ref(ek.Suite(CASES, generate_essay, [ek.regex()]).run().record)
        # A second run makes the event loop drop its references to the first.
        ek.Suite(CASES[:1], generate_essay, [ek.regex()]).run()
        assert record_ref() is None
    finally:
        gc.enable()


def test_the_gates_extra_trials_share_memory_with_equal_outputs():
    suite = ek.Suite(CASES, lambda: "Essay", [ek.regex()])
    suite.accept()
    check = suite.variant("broken", task=lambda input: input + "x" * MIN_LONG_TEXT_CHARS).check()
    extra_trials = check.decision.retries
    assert extra_trials
    assert len({id(trial.output) for trial in check.run.record.trials + extra_trials}) == len(CASES)
