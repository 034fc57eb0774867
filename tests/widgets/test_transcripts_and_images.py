"""Display of conversation transcripts and images in widgets, label spreadsheets and reports."""

import json
from pathlib import Path

import pytest
from provider import get_user_text
from reporting.sample_suites import capture_report_outputs, write_report_page

import evalkit as ek
from evalkit.cases import read_table_rows
from evalkit.labels.session import LabelSession
from evalkit.labels.spreadsheets import export_labels

SUITE_SOURCE = """
import evalkit as ek
from PIL import Image

Image.new("RGB", (900, 300), "teal").save("receipt.png")
first_turn = "<img src=x onerror=alert(1)>"

def create_suite(rubric="Polite.", greeting="Hello"):
    def reply_to_user(messages):
        return greeting if len(messages) == 1 else "Bye"

    case = {"id": "chat", "turns": [first_turn, "Thanks"], "attachments": "receipt.png"}
    judge = ek.judge(rubric, transcript=True)
    return ek.Suite([case], ek.Conversation(reply_to_user), judge, name="chat")
"""
EXPECTED_STEPS = [
    "user\n<img src=x onerror=alert(1)>",
    "assistant\nHello",
    "user\nThanks",
    "assistant\nBye",
]


def build_judge_reply(body):
    return {"explanation": "So.", "verdict": "fail" if "Go away" in json.dumps(body) else "pass"}


@pytest.fixture
def create_suite(provider):
    """The suite factory that `SUITE_SOURCE` defines, with a mock judge."""
    provider.reply_handler = build_judge_reply
    namespace = {}
    exec(SUITE_SOURCE, namespace)
    return namespace["create_suite"]


def assert_transcript_and_image_shown(container, expected_width):
    container.locator(".ek-step").last.wait_for()
    assert container.locator(".ek-step").all_inner_texts() == EXPECTED_STEPS
    get_width_script = "async (image) => (await image.decode(), image.naturalWidth)"
    assert container.locator("img").evaluate(get_width_script) == expected_width


@pytest.mark.browser
@pytest.mark.xdist_group("jupyterlab")
def test_widgets_show_transcript_and_image(browser, jupyterlab, kernel_provider):
    kernel_provider.reply_handler = build_judge_reply
    with jupyterlab.open_notebook(browser) as notebook:
        notebook.run_cell(f"{SUITE_SOURCE}\nrun = create_suite().run(progress=False)")
        assert_transcript_and_image_shown(notebook.display_widget("ek.explore(run)"), 480)
        assert_transcript_and_image_shown(notebook.display_widget("ek.label(run)"), 900)
        assert (notebook.page_errors, notebook.external_request_urls) == ([], [])


@pytest.mark.browser
def test_report_shows_transcript_and_image(browser, create_suite):
    page = browser.new_page(offline=True)
    page.goto(write_report_page(capture_report_outputs(create_suite().run(), "cases")))
    page.get_by_label("Search cases").fill("hello receipt")
    page.locator(".ek-case summary").click()
    assert_transcript_and_image_shown(page, 240)
    page.close()


def test_label_is_specific_to_its_transcript_and_rejudge_sends_the_transcript(
    provider, create_suite
):
    LabelSession(create_suite().run().record).answer(True)
    assert LabelSession(create_suite().run().record).current is None
    assert LabelSession(create_suite(greeting="Go away").run().record).current.label is None
    assert create_suite("Kind.").rejudge() == 1
    image, text = get_user_text(provider.requests[-1])
    assert image["type"] == "image" and "Hello" in text["text"]


def test_exported_spreadsheet_contains_the_transcript(create_suite):
    export_labels(create_suite().run().record, "sheet.csv")
    [row] = read_table_rows("sheet.csv")
    assert row.cells["transcript"].splitlines() == [
        step.replace("\n", ": ") for step in EXPECTED_STEPS
    ]


def test_image_modified_after_the_run_is_not_shown(create_suite):
    run = create_suite().run()
    Path("receipt.png").write_bytes(Path("receipt.png").read_bytes() + b"\0")
    [(caption, jpeg)] = ek.explore(run).view["trial"]["files"]
    assert "not shown" in caption and not jpeg


def test_thumbnail_is_encoded_once_per_widget_and_attachment_path_is_hidden(
    create_suite, monkeypatch
):
    run = create_suite().run()
    thumbnail_sizes = []
    monkeypatch.setattr(
        "evalkit.cases.previews._encode_thumbnail",
        lambda _, max_side_px: thumbnail_sizes.append(max_side_px),
    )
    LabelSession(run.record, labeller="a script").answer(True)
    assert thumbnail_sizes == []
    explorer = ek.explore(run)
    labelling_widget = ek.label(run)
    explorer._handle_custom_msg({"command": "filter", "arguments": {"search": "hello"}}, [])
    labelling_widget._handle_custom_msg(
        {"command": "save_note", "arguments": {"position": 1, "text": "Hm."}}, []
    )
    assert thumbnail_sizes == [480, 1000]
    assert [name for name, *_ in explorer.view["trial"]["fields"]] == ["turns", "output"]
    assert "attachments" not in dict(labelling_widget.view["card"]["columns"])
