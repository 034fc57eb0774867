"""Small suites with known results, shared by the reporting tests."""

from pathlib import Path
from unittest import mock

from nbformat.v4 import new_code_cell, new_notebook, new_output

import evalkit as ek
from evalkit.reporting.html_export import render_report_page
from evalkit.reporting.report_data import build_report_data, write_report_data

SECTIONS = ["verdict", "categories", "prompt", "cases", "judge", "trend", "provenance"]

CANARY_SECRET = "sk-ant-CANARY"
INJECTION_STRINGS = [
    "<script>alert(1)</script>",
    "<img src=x onerror=0>",
    "=1+1",
    "a|b",
    "@team",
    "<!channel>",
    "$x$",
    "<b>&amp;</b> %{x}",
]


def build_classifier_suite(labels, name="labels", cases_per_label=4, **options):
    """Build a suite that misclassifies only the labels listed after "Forget:" in its prompt."""

    def classify_input(input, prompt):
        label = labels[int(input.split()[0])]
        is_forgotten = label in prompt.partition("Forget:")[2].splitlines()
        return labels[(labels.index(label) + 1) % len(labels)] if is_forgotten else label

    cases = [
        {"id": f"{label} {n}", "input": f"{i} {label}", "expected": label, "category": label}
        for i, label in enumerate(labels)
        for n in range(cases_per_label)
    ]
    task = ek.Function(classify_input, prompt="Classify.")
    return ek.Suite(cases, task, ek.exact(), name=name, **options)


def build_regressed_variant(suite, *labels):
    """Build a variant of a classifier suite that misclassifies `labels`."""
    return suite.variant("forgetful", prompt="\n".join(["Classify.", "Forget:", *labels]))


def run_regressed_check(labels=("a", "b", "c"), **options):
    """Run a check in which every case of `labels[0]` regresses from the baseline."""
    suite = build_classifier_suite(list(labels), **options)
    suite.accept(progress=False)
    return build_regressed_variant(suite, labels[0]).check(progress=False)


def build_replay_suite(replies, name="echo", category=lambda n: None, **options):
    """Build a suite whose case n outputs `replies[n]` and passes unless it contains "wrong".

    A reply that is callable is called on each trial. A reply that is an exception is raised.
    """

    def replay_reply(number):
        reply = replies[number]
        reply = reply() if callable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        return reply

    def is_correct(output):
        return "wrong" not in output

    cases = [
        {"id": f"c{n}", "input": f"question {n}", "number": n, "category": category(n)}
        for n in range(len(replies))
    ]
    return ek.Suite(
        cases, replay_reply, [is_correct, *options.pop("scorers", ())], name=name, **options
    )


def check_changed_replies(before, after, **options):
    """Accept the replies `before` as the baseline, then check the replies `after` against it."""
    build_replay_suite(before, **options).accept(progress=False, repetitions=2)
    return build_replay_suite(after, **options).check(progress=False)


def capture_report_outputs(result, *sections, rows=None):
    """Return the MIME bundles that a run's or check's report displays once saved and reloaded."""
    is_check = isinstance(result, ek.Check)
    path = Path("s.report.json.gz")
    bundles = []
    report_data = (
        build_report_data(result.run.record, result.decision)
        if is_check
        else build_report_data(result.record)
    )
    write_report_data(report_data, path)
    report = ek.load_report(path)
    with mock.patch("IPython.display.display", lambda bundle, raw: bundles.append(bundle)):
        for section in sections or SECTIONS:
            report.show(section, rows)
    return bundles


def write_report_page(bundles):
    """Export the MIME `bundles` as a report page, without a kernel, and return its file URI."""
    cell = new_code_cell(outputs=[new_output("display_data", data=bundle) for bundle in bundles])
    html = render_report_page(new_notebook(cells=[cell]), "A report", Path())
    Path("page.html").write_text(html, "utf-8")
    return Path("page.html").resolve().as_uri()
