"""Regenerate docs/images/workbench.png and labelling.png, in JupyterLab under Chromium.

Usage: python scripts/screenshot_widgets.py [--dark] [OUTPUT_DIRECTORY]

It needs no API key. The labelling screenshot shows an LLM judge's rubric, so the tests' loopback
server mocks the judge, and replies with the scores of the example's local grader.
"""

import argparse
import csv
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

REPOSITORY = Path(__file__).resolve().parent.parent
REPLIES_DIRECTORY = REPOSITORY / "datasets/support-replies"
sys.path[:0] = str(REPOSITORY / "tests"), str(REPLIES_DIRECTORY)

import grader  # noqa: E402
from provider import FAKE_API_KEY, MockProvider, get_user_text  # noqa: E402
from widgets.jupyterlab_driver import start_jupyterlab  # noqa: E402

FONT_CSS = ":root { --jp-ui-font-family: Inter, system-ui, sans-serif !important }"
expect.set_options(timeout=60_000)


def find_case(text):
    """Return the example case whose reply occurs in `text`."""
    cases = map(json.loads, (REPLIES_DIRECTORY / "cases.jsonl").read_text().splitlines())
    return next(case for case in cases if case["reply"] in text)


def build_judge_reply(body):
    """Build the reply to a judge request from the local grader's scores."""
    case = find_case(get_user_text(body))
    reason = grader.quality(case["reply"], case["policy"]).reason
    scores = re.findall(r"(\w+) (\d):", reason)
    return {"explanation": reason} | {name: int(score) for name, score in scores}


def get_score_keys(output):
    """Return the digits to type for an output: its three scores in the example's labels."""
    rows = csv.DictReader((REPLIES_DIRECTORY / "sample-labels.csv").read_text().splitlines())
    row = next(row for row in rows if row["case_id"] == find_case(output)["id"])
    return row["factuality"] + row["tone"] + row["actionability"]


def prepare_workbench(notebook):
    """Display a workbench with two attempts, each scored on the holdout, and return its panel."""
    panel = notebook.display_widget('ek.workbench(ek.Suite.load("datasets/support-triage"))')
    edited_prompt = (REPOSITORY / "datasets/support-triage/prompt-edited.md").read_text()
    for number, prompt in enumerate([panel.get_by_label("Prompt").input_value(), edited_prompt], 1):
        panel.get_by_label("Prompt").fill(prompt)
        panel.get_by_role("button", name="Run").click()
        expect(panel.locator(".ekw-result")).to_contain_text(f"Attempt {number}")
        panel.get_by_role("button", name="Score holdout").click()
        expect(panel.get_by_role("option", name=f"#{number}")).to_contain_text("holdout")
    panel.get_by_label("Prompt").evaluate("(editor) => editor.scrollTo(0, 0)")
    return panel


def prepare_labelling(notebook):
    """Display a labelling widget with its seventh output partly scored, and return its panel."""
    run = 'ek.Suite.load("datasets/support-replies/claude.yaml").run(progress=False)'
    panel = notebook.display_widget(f'ek.label({run}, labeller="model-labelled")')
    panel.locator(".ekw-head").click()
    for position in range(1, 8):
        expect(panel).to_contain_text(f"Output {position} of")
        keys = get_score_keys(panel.locator(".ekw-output").inner_text())
        notebook.page.keyboard.type(keys if position < 7 else keys[0])
    return panel


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "output_directory", nargs="?", type=Path, default=REPOSITORY / "docs/images"
    )
    parser.add_argument("--dark", action="store_true")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        MockProvider() as judge,
        sync_playwright() as playwright,
    ):
        judge.reply_handler = build_judge_reply
        shutil.copytree(REPOSITORY / "datasets", Path(directory, "datasets"))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page_options = {
            "color_scheme": "dark" if arguments.dark else "light",
            "device_scale_factor": 1.25,
        }
        with (
            start_jupyterlab(
                Path(directory), ANTHROPIC_BASE_URL=judge.url, ANTHROPIC_API_KEY=FAKE_API_KEY
            ) as lab,
            lab.open_notebook(browser, height=1500, **page_options) as notebook,
        ):
            notebook.page.add_style_tag(content=FONT_CSS)
            notebook.run_cell("import evalkit as ek")
            for name, prepare in [
                ("workbench", prepare_workbench),
                ("labelling", prepare_labelling),
            ]:
                panel = prepare(notebook)
                notebook.page.mouse.move(0, 0)
                panel.screenshot(path=arguments.output_directory / f"{name}.png")


if __name__ == "__main__":
    main()
