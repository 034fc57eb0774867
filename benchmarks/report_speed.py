"""Time the report against a bare papermill and nbconvert run of five trivial charts.

Usage: python benchmarks/report_speed.py [ROUNDS]

Each is timed in a new process, imports included. They alternate, and the ratios are of medians.
The target ratios are 1.5 for the example, and 3 with under 15 MB for 20,000 trials. If Chromium is
at EVALKIT_CHROMIUM or on the PATH, the case table's filters are timed too. Their target is 100 ms.
"""

import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

import evalkit as ek

EXAMPLE_DIRECTORY = Path(__file__).resolve().parent.parent / "datasets" / "support-triage"
BARE_SCRIPT = """
import nbconvert, papermill
notebook = papermill.execute_notebook("bare.ipynb", "out.ipynb", kernel_name="python3")
open("bare.html", "w").write(nbconvert.HTMLExporter().from_notebook_node(notebook)[0])
"""

# Returns the milliseconds of each filter action, including the layout of its result.
MEASURE_FILTERS_JS = """() => {
  const table = document.querySelector(".ek-cases"), search = table.querySelector("input");
  const createSetter = (field, value) => () => {
    field.value = value;
    field.dispatchEvent(new Event("input"));
  };
  const category = table.querySelector("select");
  const actions = [
    ...["e", "c19", "intent-7 other", "no match", ""].map((text) => createSetter(search, text)),
    ...["intent-5", ""].map((name) => createSetter(category, name)),
    ...[...table.querySelectorAll(".ek-views button")].map((button) => () => button.click()),
  ];
  return actions.map((action) => {
    const start = performance.now();
    action();
    table.offsetHeight; // forces a layout
    return performance.now() - start;
  });
}"""


def write_bare_notebook() -> None:
    charts = [f"go.Figure(go.Bar(y=[1, 2, {number}]))" for number in range(5)]
    cells = map(nbformat.v4.new_code_cell, ["import plotly.graph_objects as go", *charts])
    notebook = nbformat.v4.new_notebook(cells=list(cells))
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, "bare.ipynb")


def store_large_check(name: str, reply_word_count: int = 0) -> None:
    """Store a check of 20,000 cases of about 300 characters in 77 categories, where 10% break.

    In both the baseline and the check, those cases append `reply_word_count` words to their answer.
    """
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=5)) for _ in range(5000)]
    cases = [
        {"id": f"c{n}", "input": " ".join(rng.choices(words, k=50))}
        | dict.fromkeys(["expected", "category"], f"intent-{n % 77}")
        for n in range(20_000)
    ]
    broken_ids = {case["id"] for case in rng.sample(cases, 2_000)}

    def build_suite(is_broken: bool) -> ek.Suite:
        def build_reply(case: dict[str, str]) -> str:
            if case["id"] not in broken_ids:
                return case["expected"]
            answer = "other" if is_broken else case["expected"]
            return " ".join([answer, *rng.choices(words, k=reply_word_count)])

        def matches_first_word(output: str, expected: str) -> bool:
            return output.split()[0] == expected

        rows = [case | {"reply": build_reply(case)} for case in cases]
        return ek.Suite(rows, ek.Recorded("reply"), matches_first_word, name=name, dir=name)

    build_suite(is_broken=False).accept(progress=False)
    build_suite(is_broken=True).check(progress=False)


def measure_case_tables(names: list[str]) -> None:
    """Print how long each named report takes to open and to filter its cases."""
    chromium_path = shutil.which(os.environ.get("EVALKIT_CHROMIUM", "chromium"))
    if not chromium_path:
        print("Chromium is not installed, so the tables were not timed.")
        return
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium_path).new_page()
        for name in names:
            page.goto(Path(f"reports/{name}.html").resolve().as_uri())
            page.wait_for_selector(".ek-views")
            load_time_s = page.evaluate("performance.now()") / 1000
            views = ", ".join(page.locator(".ek-views button").all_inner_texts()[:3])
            latencies_ms = page.evaluate(MEASURE_FILTERS_JS)
            print(
                f"{name:<15} opens in {load_time_s:.1f} s, "
                f"filters in {statistics.median(latencies_ms):.0f} ms, "
                f"at most {max(latencies_ms):.0f} ms. {views}"
            )


def main(round_count: int) -> None:
    example = ek.Suite.load(EXAMPLE_DIRECTORY)
    example.variant("edited", prompt=EXAMPLE_DIRECTORY / "prompt-edited.md").check(
        progress=False
    ).blame()
    store_large_check("large")
    store_large_check("long", reply_word_count=670)
    write_bare_notebook()
    names = ["support-triage", "large", "long"]
    commands = {"bare": ["-c", BARE_SCRIPT]} | {n: ["-m", "evalkit", "report", n] for n in names}
    durations_s = {name: [] for name in commands}
    for _ in range(round_count):
        for name, arguments in commands.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            durations_s[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(values) for name, values in durations_s.items()}
    for name, median_s in medians.items():
        size_mb = next(Path().rglob(f"{name}.html")).stat().st_size / 1e6
        ratio = median_s / medians["bare"]
        print(f"{name:<15} {median_s:5.2f} s  {ratio:.2f} x bare  {size_mb:5.1f} MB")
    measure_case_tables(names[1:])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.environ["EVALKIT_HOME"] = directory
        os.chdir(directory)
        main(int(sys.argv[1]) if sys.argv[1:] else 3)
