"""Browser tests of the widgets in JupyterLab. The tests share one page and one kernel."""

import re
import shutil
import threading

import pytest
from playwright.sync_api import expect
from provider import FAKE_API_KEY, MockError, build_tool_use_reply, get_system_text, get_user_text

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("jupyterlab")]
expect.set_options(timeout=60_000)

INJECTION_TEXT = (
    "<script>alert(1)</script> <img src=x onerror=alert(1)> =1+1 a|b @team <!channel> $x$"
)
SETUP_CELL = f"""
from pathlib import Path
import evalkit as ek
INJECTION_TEXT = {INJECTION_TEXT!r}

def run_recorded_suite(name, scorer=None, case_count=5):
    def score_last_digit(output):
        return ek.Score(1, passed=output[-1] in "024", reason=f"VERDICT-{{name}}-{{output}}")
    cases = [
        {{"id": f"c{{i}}", "input": f"q{{i}}", "output": f"a{{i}}"}} for i in range(case_count)
    ]
    suite = ek.Suite(cases, ek.Recorded("output"), scorer or score_last_digit, name=name)
    return suite.run(progress=False)

def create_echo_suite(name, case_count=6, prompt="Echo."):
    # The IDs include `name`, so that suites share no cached replies.
    ids = (f"c{{i}} of {{name}}" for i in range(case_count))
    cases = [{{"id": id, "input": f"q{{i}}", "expected": f"q{{i}}"}} for i, id in enumerate(ids)]
    return ek.Suite(cases, ek.Prompt("claude-haiku-5-5", prompt), ek.exact(), name=name)
"""


@pytest.fixture(scope="module")
def shared_notebook(browser, jupyterlab):
    with jupyterlab.open_notebook(browser, height=1500) as notebook:
        notebook.run_cell(SETUP_CELL)
        yield notebook


@pytest.fixture
def notebook(shared_notebook, kernel_provider):
    """The shared notebook. Teardown checks its cells, page errors and external requests."""
    kernel_provider.reply_handler = get_user_text
    shared_notebook.page_errors.clear()
    yield shared_notebook
    assert shared_notebook.cell_types == ["code", "code"], (
        "a key reached JupyterLab's cell commands"
    )
    assert (shared_notebook.page_errors, shared_notebook.external_request_urls) == ([], [])


def click_button(panel, name):
    panel.get_by_role("button", name=name).click()


def get_history_row(panel, name):
    return panel.get_by_role("option", name=name)


@pytest.fixture
def blocked_replies(notebook, kernel_provider):
    """Reply to q0 and q1 immediately, and block all other requests until teardown."""
    release_event = threading.Event()
    replies = {"q0": "q0", "q1": "wrong"}
    kernel_provider.reply_handler = lambda body: (
        replies.get(get_user_text(body)) or str(release_event.wait(60))
    )
    kernel_provider.requests.clear()
    yield
    release_event.set()


def run_attempt(panel, number):
    click_button(panel, "Run")
    expect(panel.locator(".ekw-result strong").first).to_have_text(f"Attempt {number}")


def test_workbench_shows_category_regression_then_restores_and_saves_prompt(
    notebook, lab_directory
):
    prompt_file = lab_directory / "datasets/support-triage/prompt.md"
    panel = notebook.display_widget("ek.workbench(ek.Suite.load('datasets/support-triage'))")
    editor = panel.get_by_label("Prompt")
    expect(panel.get_by_label("Model", exact=True)).to_be_hidden()
    first_prompt = prompt_file.read_text() + "Be brief.\n"
    editor.fill(first_prompt)
    run_attempt(panel, 1)
    expect(panel.get_by_label("Compared with")).to_have_value("baseline")

    editor.fill((lab_directory / "datasets/support-triage/prompt-edited.md").read_text())
    editor.press("Shift+Enter")
    expect(panel.locator(".ekw-category").first).to_contain_text("bug1/20")
    expect(panel.locator(".ekw-tile").first).to_contain_text("77.9%")
    expect(panel.locator(".ekw-column.ekw-broken")).to_contain_text("Broken · 16")
    expect(panel.locator(".ekw-diff")).to_contain_text("P0")
    click_button(panel, "Score holdout")
    expect(panel.locator(".ekw-tile").nth(2)).to_contain_text("23 of 35")

    panel.get_by_role("option", name="#1").click()
    expect(panel.locator(".ekw-result")).to_contain_text("Attempt 1")
    click_button(panel, "Restore")
    expect(editor).to_have_value(first_prompt)
    click_button(panel, "Save")
    expect(panel.locator(".ekw-state")).to_have_text("prompt.md · saved")
    assert prompt_file.read_text() == first_prompt


def test_external_file_edit_is_reported_and_both_versions_are_preserved(notebook, lab_directory):
    prompt_file = lab_directory / "shared.md"
    prompt_file.write_text("ours")
    panel = notebook.display_widget(
        "ek.workbench(create_echo_suite('shared', prompt=Path('shared.md')))"
    )
    editor = panel.get_by_label("Prompt")
    file_state = panel.locator(".ekw-state")
    expect(file_state).to_have_text("shared.md · saved")
    prompt_file.write_text("theirs")
    expect(file_state).to_have_text("shared.md · changed elsewhere")
    editor.fill("mine")
    click_button(panel, "Save")
    expect(panel.get_by_role("alert")).to_contain_text("nothing was saved")
    click_button(panel, "Load the file")
    expect(editor).to_have_value("theirs")
    get_history_row(panel, "Draft mine").click()
    expect(editor).to_have_value("mine")
    assert prompt_file.read_text() == "theirs"
    prompt_file.unlink()
    expect(file_state).to_have_text("shared.md · missing")
    click_button(panel, "Save")
    expect(file_state).to_have_text("shared.md · saved")
    assert prompt_file.read_text() == "mine"


def test_drafts_persist_across_restore_attempt_selection_and_cell_rerun(notebook):
    code = "ek.workbench(create_echo_suite('drafted'))"
    panel = notebook.display_widget(code)
    editor = panel.get_by_label("Prompt")
    run_attempt(panel, 1)
    editor.fill("Second.")
    run_attempt(panel, 2)
    for number, text, restored_prompt in ((1, "One idea.", "Echo."), (2, "Another.", "Second.")):
        editor.fill(text)
        get_history_row(panel, f"#{number}").click()
        expect(panel.locator(".ekw-result strong").first).to_have_text(f"Attempt {number}")
        click_button(panel, "Restore")
        expect(editor).to_have_value(restored_prompt)
    editor.fill("Unfinished.")
    panel = notebook.display_widget(code)
    expect(get_history_row(panel, "Draft")).to_contain_text(
        ["Unfinished.", "Another.", "One idea."]
    )
    get_history_row(panel, "Another.").click()
    run_attempt(panel, 3)
    expect(panel.get_by_label("Compared with")).to_have_value("1")
    expect(get_history_row(panel, "#3")).to_contain_text("from #1")
    expect(panel.locator(".ekw-diff")).to_contain_text("Another")
    expect(get_history_row(panel, "Draft")).to_have_count(2)


def test_run_streams_progress_survives_cell_rerun_and_reports_cost_when_stopped(
    notebook, kernel_provider, blocked_replies
):
    code = "workbench = ek.workbench(create_echo_suite('slow'), concurrency=6); workbench"
    panel = notebook.display_widget(code)
    click_button(panel, "Run")
    expect(panel.locator(".ekw-live")).to_contain_text("2 of 6")
    expect(panel.locator(".ekw-live")).to_contain_text("wrong")
    expect(notebook.run_cell("6 * 7", cell_index=1)).to_contain_text("42")

    panel = notebook.display_widget(code)
    expect(panel.locator(".ekw-live")).to_contain_text("Running attempt 12 of 6")
    expect(panel.locator(".ekw-history")).to_contain_text("running")
    click_button(panel, "Stop")
    for text in ("Stopped after 2 trials of 6", "stopped manually", "4 requests went unanswered"):
        expect(panel.locator(".ekw-result")).to_contain_text(text)
    expect(get_history_row(panel, "#1")).to_contain_text("2 of 6stopped")
    assert get_history_row(panel, "#1").evaluate(
        "row => [...row.querySelectorAll('*')].every(e => e.scrollWidth <= e.clientWidth)"
    )
    explorer = notebook.run_cell("ek.explore(workbench.run)", cell_index=1)
    expect(explorer.get_by_role("button", name="All")).to_have_text("All2 of 6")
    expect(explorer).to_contain_text("stopped manually")

    kernel_provider.reply_handler = get_user_text
    panel.get_by_label("Model", exact=True).select_option("claude-sonnet-5-6")
    run_attempt(panel, 2)
    assert kernel_provider.requests[-1]["model"] == "claude-sonnet-5-6"
    expect(panel.locator(".ekw-column.ekw-fixed")).to_contain_text("c1")
    expect(panel.locator(".ekw-tile").nth(2)).to_contain_text("$0.0")
    expect(notebook.run_cell("workbench.suite.task, workbench.run.pass_rate", 1)).to_contain_text(
        "5-6'), 1.0"
    )


def test_pressing_run_twice_creates_one_attempt(notebook, kernel_provider):
    panel = notebook.display_widget(
        "workbench = ek.workbench(create_echo_suite('twice')); workbench"
    )
    panel.get_by_role("button", name="Run").dblclick(delay=80)
    expect(get_history_row(panel, "#1")).to_contain_text("100.0%")
    notebook.submit_code("import time; time.sleep(0.5)")
    for _ in range(2):
        panel.get_by_label("Prompt").press("Shift+Enter")
    expect(get_history_row(panel, "#2")).to_contain_text("100.0%")
    expect(notebook.run_cell("len(ek.list_runs('twice'))", cell_index=1)).to_have_text(
        re.compile("2$")
    )


def test_selected_attempt_is_highlighted_before_the_kernel_replies(notebook, lab_directory):
    panel = notebook.display_widget("ek.workbench(create_echo_suite('awaited'))")
    run_attempt(panel, 1)
    run_attempt(panel, 2)
    notebook.submit_code("import time\nwhile not Path('go-on').exists(): time.sleep(0.05)")
    try:
        get_history_row(panel, "#1").click()
        expect(get_history_row(panel, "#1")).to_have_attribute("aria-selected", "true")
        expect(panel.locator(".ekw-result")).to_have_css("opacity", "0.4")
    finally:
        (lab_directory / "go-on").touch()
    expect(panel.locator(".ekw-result strong").first).to_have_text("Attempt 1")
    expect(panel.locator(".ekw-result")).to_have_css("opacity", "1")


def test_cost_estimate_updates_on_edit_without_model_requests(notebook, kernel_provider):
    kernel_provider.requests.clear()
    panel = notebook.display_widget("ek.workbench(create_echo_suite('priced'))")
    cost_estimate = panel.locator(".ekw-cost")
    expect(cost_estimate).to_contain_text("6 trials, about $0.0009")
    panel.get_by_label("Model", exact=True).select_option("claude-opus-5-6")
    expect(cost_estimate).to_contain_text("about $0.03")
    panel.get_by_label("Prompt").fill("{{ inptu }}")
    expect(cost_estimate).to_contain_text("Did you mean 'input'?")
    assert kernel_provider.requests == []
    panel.get_by_label("Prompt").fill("Say it back.")
    run_attempt(panel, 1)
    expect(cost_estimate).to_have_text("6 trials, free from the cache")


def test_provider_outage_is_shown_and_the_attempt_can_be_stopped(notebook, kernel_provider):
    kernel_provider.set_replies(MockError(529, "Overloaded"))
    panel = notebook.display_widget("ek.workbench(create_echo_suite('down', case_count=12))")
    click_button(panel, "Run")
    expect(panel.locator(".ekw-live")).to_contain_text("Waiting for claude-haiku-5-5 (status 529)")
    click_button(panel, "Stop")
    expect(get_history_row(panel, "#1")).to_contain_text("stopped")


def test_show_more_lists_all_changed_cases(notebook, kernel_provider):
    kernel_provider.reply_handler = lambda body: (
        get_user_text(body) if get_system_text(body) == "Echo." else "no"
    )
    panel = notebook.display_widget("ek.workbench(create_echo_suite('many', case_count=30))")
    run_attempt(panel, 1)
    panel.get_by_label("Prompt").fill("Refuse.")
    run_attempt(panel, 2)
    broken_column = panel.locator(".ekw-column.ekw-broken")
    expect(broken_column).to_contain_text("20 of 30")
    click_button(broken_column, "Show more")
    expect(broken_column.locator(".ekw-case")).to_have_count(30)


def test_workbench_shows_template_and_provider_errors(notebook, kernel_provider):
    kernel_provider.set_replies(MockError(401, f"invalid key {FAKE_API_KEY}"))
    panel = notebook.display_widget("ek.workbench(create_echo_suite('refused'))")
    panel.get_by_label("Prompt").fill("{{ inptu }}")
    click_button(panel, "Run")
    expect(panel.get_by_role("alert")).to_contain_text("Did you mean 'input'?")
    panel.get_by_label("Prompt").fill("Echo.")
    click_button(panel, "Run")
    expect(panel.locator(".ekw-result")).to_contain_text("invalid key")
    assert FAKE_API_KEY not in panel.inner_text()
    kernel_provider.reply_handler = get_user_text
    run_attempt(panel, 2)


def test_explorer_filters_paginates_and_shows_the_transcript(notebook, kernel_provider):
    panel = notebook.display_widget("ek.explore(run_recorded_suite('explored', case_count=120))")
    expect(panel.locator(".ekw-row")).to_have_count(50)
    click_button(panel, "Next")
    expect(panel).to_contain_text("51–100 of 120")
    click_button(panel, "Failed")
    panel.get_by_label("Search").press_sequentially("A11")
    expect(panel).to_contain_text("1–8 of 8")
    notebook.page.keyboard.press("ArrowDown")
    expect(panel.locator(".ekw-detail")).to_contain_text("VERDICT-explored-a111")

    kernel_provider.set_replies(build_tool_use_reply("weather", city="Oslo"), "Cold.")
    panel = notebook.display_widget(
        "def weather(city: str):\n    'The weather.'\n    return 'snow'\n"
        "task = ek.Prompt('claude-haiku-5-5', tools=[weather])\n"
        "ek.explore(ek.Suite([{'input': 'Hm?', 'expected': 'Warm.'}], task, ek.exact()).run())"
    )
    for text in ("Hm?", "Cold.", "Warm.", 'weather {"city": "Oslo"}', "→ snow"):
        expect(panel.locator(".ekw-detail")).to_contain_text(text)


def test_explorer_pretty_prints_json_without_changing_values(notebook):
    output = r'{"price":1.10,"id":12345678901234567890,"tags":[],"to":{"name":"Zo\u00eb, {x}"}}'
    panel = notebook.display_widget(
        f"cases = [{{'input': 'q', 'context': 'The policy.', 'expected': 'a'}}]\n"
        f"ek.explore(ek.Suite(cases, lambda input, context: {output!r}, ek.exact()).run())"
    )
    expect(panel.locator(".ekw-field").nth(1)).to_have_text("contextThe policy.")
    assert panel.locator(".ekw-output").inner_text().splitlines() == [
        "{",
        '  "price": 1.10,',
        '  "id": 12345678901234567890,',
        '  "tags": [],',
        '  "to": {',
        '    "name": "Zoë, {x}"',
        "  }",
        "}",
    ]


def test_widgets_render_html_and_math_markup_as_plain_text(notebook):
    def assert_rendered_as_text(panel, *selectors):
        for selector in selectors:
            expect(panel.locator(selector).first).to_contain_text(INJECTION_TEXT)
        assert panel.locator("script, img, mjx-container, .MathJax").count() == 0

    notebook.run_cell(
        "names = (INJECTION_TEXT, 'b')\n"
        "cases = [{'id': name, 'input': INJECTION_TEXT, 'category': name} for name in names]\n"
        "task = ek.Function(lambda prompt: prompt, prompt='fine')\n"
        "score = lambda output: ek.Score(1, passed=output == 'fine', reason=INJECTION_TEXT)\n"
        "suite = ek.Suite(cases, task, ek.scorer(score, name='s'), name='nasty')\n"
        "run = suite.variant('v', prompt=INJECTION_TEXT).run()"
    )
    assert_rendered_as_text(
        notebook.display_widget("ek.explore(run)"), ".ekw-row", ".ekw-output", ".ekw-reason"
    )
    panel = notebook.display_widget("ek.label(run, labeller='model-labelled')")
    click_button(panel, "Fail")
    assert_rendered_as_text(panel, ".ekw-pane", ".ekw-output", ".ekw-reason")
    panel = notebook.display_widget("ek.workbench(suite)")
    run_attempt(panel, 1)
    panel.get_by_label("Prompt").fill(INJECTION_TEXT)
    run_attempt(panel, 2)
    assert_rendered_as_text(panel, ".ekw-diff", ".ekw-category", ".ekw-pairs")


def test_kernel_restart_is_reported_and_preserves_prompt_and_draft(
    notebook, lab_directory, blocked_replies
):
    prompt_file = lab_directory / "keyed.md"
    original_prompt = "Keys look like sk-ant-api03-XXXX."
    prompt_file.write_text(original_prompt)
    code = "ek.workbench(create_echo_suite('restarted', prompt=Path('keyed.md')), concurrency=6)"
    panel = notebook.display_widget(code)
    editor = panel.get_by_label("Prompt")
    attempted_prompt = f"{original_prompt} Echo."
    editor.fill(attempted_prompt)
    click_button(panel, "Run")
    expect(panel.locator(".ekw-live")).to_contain_text("2 of 6")
    editor.fill("Typed meanwhile.")
    notebook.restart_kernel()
    expect(panel).to_contain_text("The kernel was restarted")
    expect(panel.locator(".ekw-live")).to_be_hidden()
    expect(panel.locator(".ekw-history")).not_to_contain_text("running")

    notebook.run_cell(SETUP_CELL)
    panel = notebook.display_widget(code)
    expect(panel.locator(".ekw-result")).to_contain_text("Its kernel ended")
    expect(get_history_row(panel, "Draft")).to_contain_text("Typed meanwhile.")
    click_button(panel, "Restore")
    expect(editor).to_have_value(attempted_prompt)
    click_button(panel, "Save")
    expect(panel.locator(".ekw-state")).to_have_text("keyed.md · saved")
    assert prompt_file.read_text() == attempted_prompt


def test_tutorial_notebook_runs_and_reloads_without_errors(
    browser, jupyterlab, lab_directory, repository
):
    def assert_rendered_without_errors():
        expect(page.locator(".ekw-panel")).to_have_count(2)
        # A saved chart is a static image until the pointer hovers over it.
        expect(page.locator(".ytick:visible, .plot-img[src]:visible").first).to_be_visible()
        expect(page.locator(".ek-card").last).to_contain_text("pass")
        expect(page.locator(".ekw-absent:visible, .ekw-notice:visible")).to_have_count(0)
        error_selector = "[data-mime-type$='.stderr'], [data-mime-type$='.error']"
        assert page.locator(error_selector).all_inner_texts() == []
        assert "model not found" not in page.locator(".jp-Notebook").inner_text()

    notebook_path = "notebooks/prompt_iteration.ipynb"
    (lab_directory / "notebooks").mkdir()
    shutil.copy(repository / notebook_path, lab_directory / notebook_path)
    with jupyterlab.open_notebook(browser, notebook_path, color_scheme="dark") as notebook:
        page = notebook.page
        notebook.run_all_cells()
        assert_rendered_without_errors()
        notebook.save_and_reload()
        assert_rendered_without_errors()
        assert (notebook.page_errors, notebook.external_request_urls) == ([], [])


def test_suggest_runs_the_revised_prompt_without_changing_the_editor(notebook, kernel_provider):
    replies = ["Sure!", {"prompt": "Echo exactly."}]
    release_event = threading.Event()

    def handle_request(body):
        if "<prompt>" in get_user_text(body):
            return release_event.wait(60) and replies.pop(0)
        return get_user_text(body) if "exactly" in get_system_text(body) else "wrong"

    kernel_provider.reply_handler = handle_request
    panel = notebook.display_widget("ek.workbench(create_echo_suite('suggested'))")
    run_attempt(panel, 1)
    click_button(panel, "Suggest")
    expect(panel.get_by_role("button", name="Suggest")).to_be_disabled()
    panel.get_by_label("Prompt").fill("Typed meanwhile")
    release_event.set()
    expect(panel.get_by_role("alert")).to_contain_text("could not be used")
    expect(panel).to_contain_text(re.compile(r"writer's calls: \$0\.0*[1-9]"))
    click_button(panel, "Suggest")
    expect(panel.locator(".ekw-column.ekw-fixed")).to_contain_text("Fixed · 6")
    expect(panel.locator(".ekw-diff")).to_contain_text("exactly")
    expect(panel.get_by_label("Prompt")).to_have_value("Typed meanwhile")
    expect(panel.get_by_role("button", name="Suggest", exact=True)).to_be_hidden()


def test_stop_cancels_suggest_and_reports_possible_cost(notebook, kernel_provider):
    request_received = threading.Event()
    release_event = threading.Event()

    def handle_request(body):
        if "<prompt>" not in get_user_text(body):
            return "wrong"
        request_received.set()
        return release_event.wait(60) and {"prompt": "Echo exactly."}

    kernel_provider.reply_handler = handle_request
    panel = notebook.display_widget(
        "workbench = ek.workbench(create_echo_suite('cancelled')); workbench"
    )
    run_attempt(panel, 1)
    click_button(panel, "Suggest")
    expect(panel).to_contain_text("Asking the writer")
    assert request_received.wait(60)
    click_button(panel, "Stop")
    expect(panel).to_contain_text(re.compile(r"1 unanswered request may be billed, for up to \$0"))
    release_event.set()
    expect(panel.get_by_role("button", name="Suggest")).to_be_enabled()
    expect(panel.get_by_role("button", name="Stop")).to_be_hidden()
    expect(panel.get_by_role("alert")).to_have_count(0)
    second_view = notebook.run_cell("workbench", cell_index=1)
    expect(second_view.get_by_role("option", name="#")).to_have_count(1)
    notebook.run_cell("pass", cell_index=1)


def test_candidates_are_reviewed_by_keyboard_and_shown_as_text(notebook):
    rows_code = (
        "[{'keep': None, 'input': text, 'expected': 'a'} for text in (INJECTION_TEXT, 'two')]"
    )
    panel = notebook.display_widget(
        f"candidates = ek.load_cases({rows_code}); ek.review(candidates)"
    )
    expect(panel).to_contain_text(INJECTION_TEXT)
    panel.press("f")
    expect(panel).to_contain_text("Candidate 2 of 2")
    panel.press("p")
    expect(panel).to_contain_text("1 kept, 1 dropped")
    expect(notebook.run_cell("list(candidates.keep)", 1)).to_contain_text("['no', 'yes']")


def test_review_widget_reports_a_kernel_restart(notebook):
    panel = notebook.display_widget("ek.review(ek.load_cases([{'keep': None, 'input': 'one'}]))")
    notebook.restart_kernel()
    panel.press("p")
    expect(panel).to_contain_text("The kernel was restarted")
    notebook.run_cell(SETUP_CELL)
