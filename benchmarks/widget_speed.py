"""Measure the widgets' latency in JupyterLab under Chromium, on 200 and on 20,000 trials.

Usage: python benchmarks/widget_speed.py

Each latency is measured in the page, from the key or click to the first frame with the result.
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from widgets.jupyterlab_driver import start_jupyterlab

TRIAL_COUNTS = (200, 20_000)
KEY_PRESS_COUNT = 60
PRELOAD_WAIT_MS = 20_000  # the workbench preloads the other attempts while a user reads the first
SETUP_CELL = """
import evalkit as ek

def write_reply(input, prompt):
    return f"{prompt} {input} " + "Thank you for writing to us. " * 10

def score_reply(output):
    return ek.Score(1, passed=hash(output) % 10 > 1, reason="It reads well enough.")

def create_suite(n):
    cases = [{"input": f"Question {i}. " * 10, "category": f"kind {i % 77}"} for i in range(n)]
    task = ek.Function(write_reply, prompt="Hello.")
    return ek.Suite(cases, task, score_reply, name=f"speed-{n}")
"""
IMPORT_LABELS_CELL = """
with open(sheet := f"{run.id}.csv", "w") as file:
    ids = run.trials.case_id[::10]
    file.write("case_id,passed\\n" + "".join(f"{id},yes\\n" for id in ids))
run.import_labels(sheet, labeller="another")
"""
CREATE_ATTEMPTS_CELL = """
iteration = ek.Iteration(suite)
for n in range(4):
    iteration.run(f"Prompt {n}.")
"""
# Types `key` into `target`, presses `key` on the panel, or clicks `target`. Resolves to the
# milliseconds until `observed` has changed and its text starts with `prefix`.
MEASURE_LATENCY_JS = """(panel, [target, key, observed, prefix]) => new Promise((resolve) => {
    const startTime = performance.now();
    const observer = new MutationObserver(() => {
        if (!panel.querySelector(observed).textContent.startsWith(prefix)) return;
        observer.disconnect();
        requestAnimationFrame(() => resolve(performance.now() - startTime));
    });
    observer.observe(panel.querySelector(observed), { childList: true });
    const element = target && panel.querySelector(target);
    if (key && element) {
        element.value += key;
        element.dispatchEvent(new Event("input"));
    } else if (key) panel.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
    else element.click();
})"""


def measure_latency_ms(panel, observed, key=None, target=None, prefix="", pause_ms=50):
    """Pause, and then time one action. `observed` and `target` are CSS selectors."""
    panel.page.wait_for_timeout(pause_ms)
    return panel.evaluate(MEASURE_LATENCY_JS, [target, key, observed, prefix])


def measure_attempt_selection_ms(panel, number):
    row = f".ekw-history .ekw-row:nth-last-child({number})"
    return measure_latency_ms(panel, ".ekw-result", target=row, prefix=f"Attempt {number}")


def measure_labelling(notebook, sample_size):
    panel = notebook.display_widget(f"ek.label(run, labeller='benchmark', size={sample_size})")
    return [measure_latency_ms(panel, ".ekw-panes", "p") for _ in range(KEY_PRESS_COUNT)]


def measure_widgets(notebook, trial_count):
    """Return the latencies in milliseconds of each action, by its name."""
    latencies = {}
    notebook.run_cell(f"suite = create_suite({trial_count}); run = suite.run(progress=False)")
    latencies["label: key to next output"] = measure_labelling(
        notebook, max(trial_count // 10, 100)
    )
    notebook.run_cell(IMPORT_LABELS_CELL)
    latencies["label: with 10% already in the file"] = measure_labelling(
        notebook, max(trial_count // 10, 200)
    )

    panel = notebook.display_widget("ek.explore(run)")
    latencies["explore: key to next trial"] = [
        measure_latency_ms(panel, ".ekw-detail", "j") for _ in range(KEY_PRESS_COUNT)
    ]
    latencies["explore: key to search results"] = [
        measure_latency_ms(panel, ".ekw-list", key, "input") for key in "thank 12"
    ]

    notebook.run_cell(CREATE_ATTEMPTS_CELL)
    panel = notebook.display_widget("ek.workbench(suite)")
    notebook.page.wait_for_timeout(PRELOAD_WAIT_MS)
    latencies["workbench: click to another attempt"] = [
        measure_attempt_selection_ms(panel, number) for number in (3, 2, 1, 4) * 3
    ]
    latencies["workbench: key to the editor"] = [  # each pause triggers a cost estimate
        measure_latency_ms(panel, ".ekw-state", "a", "textarea", pause_ms=500) for _ in range(12)
    ]
    panel = notebook.display_widget("ek.workbench(suite)")
    latencies["workbench: a click as soon as it opens"] = [measure_attempt_selection_ms(panel, 3)]
    return latencies


def main():
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with start_jupyterlab(Path(directory)) as lab, lab.open_notebook(browser) as notebook:
            notebook.run_cell(SETUP_CELL)
            small, large = (measure_widgets(notebook, count) for count in TRIAL_COUNTS)
    print(f"{'median ms (worst)':40}{TRIAL_COUNTS[0]:>14,}{TRIAL_COUNTS[1]:>14,}   ratio")
    for name in small:
        cells = "".join(
            f"{statistics.median(latencies):.0f} ({max(latencies):.0f})".rjust(14)
            for latencies in (small[name], large[name])
        )
        ratio = statistics.median(large[name]) / statistics.median(small[name])
        print(f"{name:40}{cells}{ratio:8.1f}")


if __name__ == "__main__":
    main()
