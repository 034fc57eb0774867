from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from evalkit.cases import read_table_rows, write_table
from evalkit.errors import DataError
from evalkit.labels.judge_agreement import compute_run_agreement
from evalkit.labels.label_file import get_labels_path, load_suite_labels
from evalkit.labels.spreadsheets import export_labels, import_labels

JUDGE_VERDICTS = [index % 10 > 0 for index in range(200)]


def write_sheet(text):
    Path("sheet.csv").write_text(text)
    return "sheet.csv"


@pytest.mark.parametrize("filename", ["sheet.csv", "sheet.xlsx"])
def test_export_omits_verdicts_and_a_half_filled_sheet_imports(make_run, label_sample, filename):
    run = make_run(JUDGE_VERDICTS, output="=1+{}".format, criteria=True)
    assert export_labels(run, filename) == 20
    frame = pd.DataFrame(row.cells for row in read_table_rows(filename))
    assert list(frame) == ["case_id", "input", "expected", "output", "rubric", "item"]
    with pytest.raises(DataError, match="no row has an answer under passed or facts or tone"):
        import_labels(run, filename)
    frame["facts"] = frame["tone"] = [2] * 10 + [None] * 10
    write_table(frame, filename)
    with pytest.raises(DataError, match="may hold labels"):
        export_labels(run, filename)
    with pytest.raises(DataError, match="line 2: this run has no such output"):
        import_labels(make_run(JUDGE_VERDICTS, criteria=True), filename)

    assert import_labels(run, filename, labeller="a") == 10
    assert compute_run_agreement(run).agreement == pytest.approx(0.9)
    saved_bytes = get_labels_path(run.dir, run.suite).read_bytes()
    import_labels(run, filename, labeller="a")
    assert get_labels_path(run.dir, run.suite).read_bytes() == saved_bytes
    assert label_sample(run, JUDGE_VERDICTS) == frame.case_id[10:].astype(int).tolist()


def test_blank_cells_preserve_existing_notes_and_scores(make_run):
    run = make_run(JUDGE_VERDICTS, criteria=True)
    import_labels(run, write_sheet("case_id,facts,tone,note\n1,2,1,Terse.\n"), labeller="a")
    import_labels(run, write_sheet("case_id,passed,facts,tone,note\n1,yes,,,\n"), labeller="a")
    [label] = load_suite_labels(run)
    assert (label.criteria, label.note) == ({"facts": 2, "tone": 1}, "Terse.")


def test_scores_from_a_sheet_with_another_scale_are_rejected(make_run):
    run = make_run(JUDGE_VERDICTS, criteria=True)
    export_labels(run, "sheet.csv")
    pd.read_csv("sheet.csv", dtype=str).assign(facts=2, tone=2).to_csv("sheet.csv", index=False)
    renumbered_scales = {name: {1: "poor", 2: "fair", 3: "good"} for name in ("facts", "tone")}
    run.setup.scorers["judge"] = replace(
        run.setup.scorers["judge"], criteria=renumbered_scales, pass_at=5
    )
    with pytest.raises(DataError, match="line 2: facts was scored from 0 to 2"):
        import_labels(run, "sheet.csv", labeller="a")


def test_sheet_with_only_case_ids_and_answers_imports(make_run):
    run = make_run(JUDGE_VERDICTS, criteria=True, repetitions=2)
    text = "Case_ID;Passed;facts;tone;Note;Labeller\n0;No;;;rude;a\n;;;;;\n1;;2;1;;b\n2;;;;;\n"
    assert import_labels(run, write_sheet(text)) == 2
    imported_labels = [
        (label.output, label.passed, label.criteria, label.note, label.labeller)
        for label in load_suite_labels(run)
    ]
    assert imported_labels == [
        ("reply 0", False, {}, "rude", "a"),
        ("reply 1", True, {"facts": 2, "tone": 1}, "", "b"),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,maybe,,,", "'maybe' is not yes/no"),
        ("nine,yes,,,", "this run has no case 'nine'"),
        (",yes,,,", "the row has no case_id"),
        ("1,,2,1.5,", "tone is 1.5, but must be one of 0, 1, 2"),
        ("1,,2,good,", "tone is 'good', which is not a number"),
        ("1,,2,,", "Answer pass or fail, or score tone"),
        ("0,no,,,", "line 2 grades this output differently"),
        ("1,yes,,,an older reply", "case '1' has no such output"),
        ("2,yes,,,", "case '2' has several outputs"),
    ],
)
def test_invalid_row_is_reported_by_line_and_nothing_is_saved(make_run, row, message):
    run = make_run(JUDGE_VERDICTS[:3], criteria=True, repetitions=2)
    run.trials[-1].output = "another"
    with pytest.raises(DataError, match=f"sheet.csv, line 3: {message}"):
        import_labels(
            run, write_sheet(f"case_id,passed,facts,tone,output\n0,yes,,,\n{row}\n"), None, "a"
        )
    assert load_suite_labels(run) == []
