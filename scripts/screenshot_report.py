"""Regenerate docs/images/report.png and reports/example/ from the example's failing check.

Usage: python scripts/screenshot_report.py

Needs Chromium, on the PATH or at EVALKIT_CHROMIUM.
"""

import os
import re
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from plotly.offline import get_plotlyjs

import evalkit as ek

REPOSITORY = Path(__file__).resolve().parent.parent
OUTPUT_DIRECTORY = REPOSITORY / "reports" / "example"

EXPORT_CHARTS_JS = """() => Promise.all([...document.querySelectorAll(".chart")].map((chart) =>
  Plotly.toImage(chart, { format: "svg", width: chart.offsetWidth, height: chart.offsetHeight })
))"""


def replace_charts_with_images(html: str, image_urls: list[str]) -> str:
    """Replace the interactive charts with static images, and remove the 4.7 MB of plotly.js."""
    chart_pattern = re.compile(r'<div class="chart".*?</script>')
    for url in image_urls:
        html = chart_pattern.sub(f'<img src="{url}" alt="A chart of pass rates">', html, count=1)
    return html.replace(f"<script>{get_plotlyjs()}</script>", "")


def main() -> None:
    suite_directory = REPOSITORY / "datasets" / "support-triage"
    with tempfile.TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
        os.environ["EVALKIT_HOME"] = temporary_directory
        suite = ek.Suite.load(suite_directory)
        check = suite.variant("prompt-edited", prompt=suite_directory / "prompt-edited.md").check()
        check.blame()
        report_path = check.report(temporary_directory)

        chromium_path = shutil.which(os.environ.get("EVALKIT_CHROMIUM", "chromium"))
        browser = playwright.chromium.launch(executable_path=chromium_path)
        viewport = {"width": 1024, "height": 800}
        page = browser.new_page(viewport=viewport, device_scale_factor=1.5, offline=True)
        page.goto(report_path.as_uri())
        page.wait_for_selector(".chart .main-svg")
        page.wait_for_selector(".ek-views")
        page.locator(".ek-case summary").first.click()
        second_row = page.locator(".ek-case").nth(1)
        bottom = second_row.evaluate("row => row.getBoundingClientRect().bottom + scrollY")
        clip = {"x": 0, "y": 0, "width": viewport["width"], "height": bottom + 1}
        page.screenshot(path=REPOSITORY / "docs/images/report.png", clip=clip, full_page=True)

        image_urls = page.evaluate(EXPORT_CHARTS_JS)
        static_html = replace_charts_with_images(report_path.read_text("utf-8"), image_urls)
        (OUTPUT_DIRECTORY / report_path.name).write_text(static_html, "utf-8")
        shutil.copy(report_path.with_suffix(".report.json.gz"), OUTPUT_DIRECTORY)


if __name__ == "__main__":
    main()
