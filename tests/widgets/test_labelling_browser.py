"""Browser tests of the labelling widget in JupyterLab. The tests share one page and one kernel."""

import json

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("jupyterlab")]
expect.set_options(timeout=60_000)

SETUP_CELL = """
import evalkit as ek

def run_recorded_suite(name, scorer=None, case_count=5):
    def score_last_digit(output):
        return ek.Score(1, passed=output[-1] in "024", reason=f"VERDICT-{name}-{output}")
    cases = [{"id": f"c{i}", "input": f"q{i}", "output": f"a{i}"} for i in range(case_count)]
    suite = ek.Suite(cases, ek.Recorded("output"), scorer or score_last_digit, name=name)
    return suite.run(progress=False)

def run_criteria_suite(name):
    criteria = dict.fromkeys(["facts", "tone", "steps"], (0, 2))
    return run_recorded_suite(name, ek.judge("Be good.", criteria=criteria, pass_at=5))
"""


@pytest.fixture(scope="module")
def shared_notebook(browser, jupyterlab):
    with jupyterlab.open_notebook(browser, height=1500) as notebook:
        notebook.run_cell(SETUP_CELL)
        yield notebook


@pytest.fixture
def notebook(shared_notebook, kernel_provider):
    """The shared notebook. Teardown checks its cells, page errors and external requests."""
    kernel_provider.reply_handler = lambda _: {
        "explanation": "So.",
        "facts": 2,
        "tone": 2,
        "steps": 1,
    }
    shared_notebook.page_errors.clear()
    yield shared_notebook
    assert shared_notebook.cell_types == ["code", "code"], (
        "a key reached JupyterLab's cell commands"
    )
    assert (shared_notebook.page_errors, shared_notebook.external_request_urls) == ([], [])


def get_button(panel, name):
    return panel.get_by_role("button", name=name)


def get_score_button(panel, criterion_index, score):
    return panel.locator(".ekw-criterion").nth(criterion_index).locator(f"button[value='{score}']")


def get_selected_scores(panel):
    return panel.locator(".ekw-anchor[aria-pressed=true]")


def open_labelling_widget(notebook, run_code):
    """Display and focus a labelling widget for the run that `run_code` evaluates to."""
    panel = notebook.display_widget(
        f"widget = ek.label({run_code}, labeller='model-labelled'); widget"
    )
    panel.locator(".ekw-head").click()
    return panel


def dispatch_keys(panel, keys):
    """Dispatch `keys` in one event loop task, so that no kernel reply is handled between them."""
    panel.evaluate(
        """(_, keys) => keys.forEach((key) => document.activeElement.dispatchEvent(
            new KeyboardEvent("keydown", { key, bubbles: true, cancelable: true })))""",
        list(keys),
    )


def read_labels(lab_directory, suite_name):
    """Return the suite's saved labels, oldest first."""
    lines = (lab_directory / f"{suite_name}.labels.jsonl").read_text().splitlines()
    return sorted(map(json.loads, lines), key=lambda label: label["at"])


def test_labels_persist_across_restart_and_labelling_resumes_at_next_output(
    notebook, lab_directory
):
    panel = open_labelling_widget(notebook, "run_recorded_suite('restart')")
    assert "VERDICT-restart" not in str(notebook.websocket_frames)
    notebook.page.keyboard.type("pf")
    expect(panel).to_contain_text("Output 3 of 5")
    expect(panel.get_by_role("status")).to_contain_text("VERDICT-restart")
    third_output = panel.locator(".ekw-output").inner_text()
    assert f"VERDICT-restart-{third_output}" not in str(notebook.websocket_frames)

    notebook.restart_kernel()
    assert [label["passed"] for label in read_labels(lab_directory, "restart")] == [True, False]
    notebook.run_cell(SETUP_CELL)
    panel = open_labelling_widget(notebook, "run_recorded_suite('restart')")
    expect(panel.locator(".ekw-output")).to_have_text(third_output)
    notebook.page.keyboard.type("ffp")
    expect(panel).to_contain_text("Sample complete")

    notebook.restart_kernel()
    notebook.run_cell(SETUP_CELL)
    expect(open_labelling_widget(notebook, "run_recorded_suite('restart')")).to_contain_text(
        "5 labelled"
    )
    assert [label["passed"] for label in read_labels(lab_directory, "restart")] == [1, 0, 0, 0, 1]


def test_queued_keys_are_applied_in_order(notebook, lab_directory):
    panel = open_labelling_widget(notebook, "run_recorded_suite('fast', case_count=8)")
    keys = [*"pfsnpass, fussy?!", "Backspace", "Enter", *"fpuFbp", *"ddxm1aa"]
    dispatch_keys(panel, keys)
    expect(panel).to_contain_text("4 labelled, 1 skipped")
    expect(panel.get_by_role("status")).to_contain_text("You ✓ pass")
    expect(panel).to_contain_text("Output 6 of 8")
    keyboard = notebook.page.keyboard
    keyboard.type("ddxm1aanskip up\n")  # JupyterLab's own shortcuts, then a note
    for _ in range(3):  # key auto-repeat
        keyboard.down("f")
    keyboard.up("f")
    expect(panel).to_contain_text("Output 7 of 8")
    assert [(label["passed"], label["note"]) for label in read_labels(lab_directory, "fast")] == [
        *[(True, ""), (False, ""), (False, "pass, fussy?"), (True, "")],
        (False, "skip up"),
    ]


def test_criteria_are_scored_with_digits(notebook, kernel_provider, lab_directory):
    kernel_provider.set_replies({"explanation": "So so.", "facts": 1, "tone": 4})
    judge = "ek.judge('Be good.', criteria={'facts': (0, 2), 'tone': (1, 10)}, pass_at=8)"
    panel = open_labelling_widget(notebook, f"run_recorded_suite('criteria', {judge})")
    notebook.page.keyboard.type("210" + "01\n" + "72")  # 7 is out of range for `facts`
    notebook.page.keyboard.press("Backspace")
    notebook.page.keyboard.type("17")
    expect(panel).to_contain_text("3 labelled")
    scores_and_verdicts = [
        (*label["criteria"].values(), label["passed"])
        for label in read_labels(lab_directory, "criteria")
    ]
    assert scores_and_verdicts == [(2, 10, True), (0, 1, False), (1, 7, True)]
    expect(panel.get_by_role("status")).to_contain_text("disagreed")


def test_failed_label_save_discards_queued_keys(notebook, lab_directory):
    panel = open_labelling_widget(notebook, "run_recorded_suite('conflict')")
    (lab_directory / "conflict.labels.jsonl").write_text("<<<<<<< HEAD\n")
    notebook.page.keyboard.type("nkeep me\n")
    dispatch_keys(panel, "pfs")
    expect(panel.get_by_role("alert")).to_contain_text("a merge conflict")
    (lab_directory / "conflict.labels.jsonl").unlink()
    notebook.page.keyboard.type("p")
    expect(panel).to_contain_text("Output 2 of 5")
    assert [label["note"] for label in read_labels(lab_directory, "conflict")] == ["keep me"]


def test_repeated_key_while_kernel_is_busy_labels_one_output(notebook, lab_directory):
    panel = open_labelling_widget(notebook, "run_recorded_suite('busy')")
    notebook.submit_code("import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)")
    dispatch_keys(panel, "pp")
    expect(panel).to_contain_text("Waiting for the kernel")
    dispatch_keys(panel, "p")
    (lab_directory / "go").touch()
    expect(panel).to_contain_text("Output 2 of 5")
    dispatch_keys(panel, "f")
    expect(panel).to_contain_text("Output 3 of 5")
    assert [label["passed"] for label in read_labels(lab_directory, "busy")] == [True, False]


def test_back_shows_saved_scores_and_editing_the_note_preserves_them(notebook, lab_directory):
    def read_answers():
        labels = read_labels(lab_directory, "revisit")
        return [(label["passed"], [*label["criteria"].values()], label["note"]) for label in labels]

    panel = open_labelling_widget(notebook, "run_criteria_suite('revisit')")
    dispatch_keys(panel, "221b")
    expect(get_selected_scores(panel)).to_have_text(["2", "2", "1"])
    expect(get_button(panel, "Pass")).to_have_attribute("aria-pressed", "true")
    for note, button_name in [("Kept by Next.", "Next"), ("Kept by Pass.", "Pass")]:
        panel.get_by_label("Note").fill(note)
        get_button(panel, button_name).click()
        expect(panel).to_contain_text("Output 2 of 5")
        expect(panel.get_by_label("Note")).to_have_value("")
        assert read_answers() == [(True, [2, 2, 1], note)]
        get_button(panel, "Back").click()
        expect(panel.get_by_label("Note")).to_have_value(note)

    dispatch_keys(panel, "f")
    expect(panel.get_by_role("alert")).to_contain_text("its scores total 5")
    dispatch_keys(panel, "012")
    expect(panel).to_contain_text("Output 2 of 5")
    assert read_answers() == [(False, [0, 1, 2], "Kept by Pass.")]


def test_note_persists_after_skip_and_focus_loss(notebook, lab_directory):
    panel = open_labelling_widget(notebook, "run_recorded_suite('notes')")
    notebook.page.keyboard.type("nlater\nsfbb")
    expect(panel).to_contain_text("1 labelled, 1 skipped")
    expect(panel).to_contain_text("Output 1 of 5")
    expect(panel.get_by_label("Note")).to_have_value("later")
    get_button(panel, "Skip").click()
    expect(panel).to_contain_text("Output 2 of 5")
    panel.get_by_label("Note").fill("left here")
    notebook.page.locator(".jp-Cell").nth(1).click()
    expect(notebook.run_cell("widget.session.current.note", cell_index=1)).to_contain_text(
        "left here"
    )
    assert [label["note"] for label in read_labels(lab_directory, "notes")] == ["left here"]


def test_draft_note_persists_across_cell_rerun_and_kernel_restart(notebook, lab_directory):
    panel = open_labelling_widget(notebook, "run_recorded_suite('drafts')")
    notebook.page.keyboard.type("nskipped\ns")
    expect(panel).to_contain_text("Output 2 of 5")
    notebook.page.keyboard.type("nhalf typed")
    expect(
        open_labelling_widget(notebook, "run_recorded_suite('drafts')").get_by_label("Note")
    ).to_have_value("skipped")
    notebook.restart_kernel()
    notebook.run_cell(SETUP_CELL)
    expect(
        open_labelling_widget(notebook, "run_recorded_suite('others')").get_by_label("Note")
    ).to_have_value("")
    panel = open_labelling_widget(notebook, "run_recorded_suite('drafts')")
    dispatch_keys(panel, "pfp")
    expect(panel).to_contain_text("3 labelled")
    assert [label["note"] for label in read_labels(lab_directory, "drafts")] == [
        "skipped",
        "half typed",
        "",
    ]


def test_a_double_click_labels_one_output(notebook, lab_directory):
    panel = open_labelling_widget(notebook, "run_criteria_suite('double')")
    get_button(panel, "Pass").dblclick()  # second click before the kernel replies
    expect(panel).to_contain_text("Output 2 of 5")
    get_button(panel, "Fail").dblclick(delay=150)  # second click after it replies
    expect(panel).to_contain_text("Output 3 of 5")
    dispatch_keys(panel, "22")
    get_score_button(panel, 2, 2).dblclick(delay=150)
    expect(panel).to_contain_text("Output 4 of 5")
    expect(get_selected_scores(panel)).to_have_count(0)
    assert [label["passed"] for label in read_labels(lab_directory, "double")] == [
        True,
        False,
        True,
    ]


def test_pass_is_rejected_when_scores_cannot_reach_the_threshold(notebook, lab_directory):
    panel = open_labelling_widget(notebook, "run_criteria_suite('impossible')")
    get_score_button(panel, 1, 0).click()
    dispatch_keys(panel, "0p")
    expect(panel.get_by_role("alert")).to_contain_text("total at most 2")
    expect(get_selected_scores(panel)).to_have_text(["0", "0"])
    dispatch_keys(panel, "f")
    expect(panel).to_contain_text("Output 2 of 5")
    [label] = read_labels(lab_directory, "impossible")
    assert (label["passed"], label["criteria"]) == (False, {"facts": 0, "tone": 0})


def test_next_advances_one_output_after_going_back_five(notebook):
    panel = open_labelling_widget(notebook, "run_recorded_suite('steps', case_count=8)")
    dispatch_keys(panel, "ppppppbbbbb")
    expect(panel).to_contain_text("6 labelled")
    expect(panel).to_contain_text("Output 2 of 8")
    get_button(panel, "Next").click()
    expect(panel).to_contain_text("Output 3 of 8")


def test_a_long_output_scrolls_by_keyboard(notebook):
    cases = "[{'input': 'q', 'output': 'line\\n' * 200}]"
    run_code = f"ek.Suite({cases}, ek.Recorded(), ek.regex('.'), name='long').run(progress=False)"
    pane = open_labelling_widget(notebook, run_code).locator(".ekw-pane").nth(1)
    notebook.page.keyboard.press("PageDown")
    assert pane.evaluate("(pane) => pane.scrollTop") > 100
    notebook.page.keyboard.press("PageUp")
    assert pane.evaluate("(pane) => pane.scrollTop") == 0


def test_reloaded_notebook_shows_a_notice_instead_of_the_missing_widget_error(notebook):
    open_labelling_widget(notebook, "run_recorded_suite('gone')")
    notice = notebook.page.get_by_text("A widget needs a running kernel")
    expect(notice).to_be_hidden()
    notebook.restart_kernel()
    notebook.save_and_reload()
    error = notebook.page.get_by_text("model not found")
    expect(error).to_be_attached()
    expect(error).to_be_hidden()
    expect(notice).to_be_visible()
    notebook.run_cell(SETUP_CELL)


def test_queued_keys_are_discarded_when_a_cell_changed_the_current_output(notebook, lab_directory):
    panel = open_labelling_widget(notebook, "run_recorded_suite('moved')")
    notebook.run_cell("widget.session.answer(True);", cell_index=1)
    panel.locator(".ekw-head").click()
    dispatch_keys(panel, "ff")
    expect(panel.get_by_role("alert")).to_contain_text("changed the current output")
    expect(panel).to_contain_text("Output 2 of 5")
    notebook.run_cell("pass", cell_index=1)
    assert [label["passed"] for label in read_labels(lab_directory, "moved")] == [True]


def test_label_from_another_session_is_shown_before_it_is_overwritten(notebook, lab_directory):
    panel = open_labelling_widget(notebook, "run_recorded_suite('both')")
    notebook.run_cell(
        "ek.label(run_recorded_suite('both'), labeller='model-labelled').session.answer(True);", 1
    )
    get_button(panel, "Fail").click()
    expect(panel.get_by_role("alert")).to_contain_text("changed elsewhere")
    expect(get_button(panel, "Pass")).to_have_attribute("aria-pressed", "true")
    panel.press("f")
    expect(panel).to_contain_text("Output 2 of 5")
    assert [label["passed"] for label in read_labels(lab_directory, "both")] == [False]
