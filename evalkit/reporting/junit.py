"""The JUnit XML format, which has a failure or an error if and only if a check did not pass.

Each suite has a test named "gate", and one test per case. A failing case that does not affect the
verdict, such as one that also fails in the baseline, is reported as skipped.
"""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from evalkit._utils.text import sanitize_text
from evalkit.gate.changes import CaseChange
from evalkit.gate.decision import Verdict
from evalkit.records.run import group_by_case
from evalkit.reporting.summary import Summary

_MAX_TEXT_CHARS = 4_000
_TAGS_BY_COUNT_ATTRIBUTE = {
    "tests": "testcase",
    "failures": "failure",
    "errors": "error",
    "skipped": "skipped",
}


def render(summaries: list[Summary]) -> str:
    """Render check results as a JUnit XML document, with one <testsuite> per summary."""
    root = Element("testsuites", name="evalkit")
    for summary in summaries:
        _add_suite(root, summary)
    for element in (root, *root):
        for attribute, tag in _TAGS_BY_COUNT_ATTRIBUTE.items():
            element.set(attribute, str(len(list(element.iter(tag)))))
    del root.attrib["skipped"]  # Jenkins' schema allows it only on <testsuite>
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_suite(root: Element, summary: Summary) -> None:
    """Append a <testsuite> that has the "gate" test and one test per case."""
    suite_name = _sanitize_and_truncate(summary.suite)
    suite = SubElement(root, "testsuite", name=suite_name, time=f"{summary.run.duration_s:.3f}")
    gate_test = SubElement(suite, "testcase", classname=suite_name, name="gate", time="0")
    _add_gate_result(gate_test, summary)
    trials_by_case_id = group_by_case(summary.run.trials)
    problem_case_ids = {case.case_id for case in summary.problem_cases}
    for case in summary.cases:
        duration_s = sum(trial.latency_s or 0 for trial in trials_by_case_id[case.case_id])
        test = SubElement(
            suite,
            "testcase",
            classname=_sanitize_and_truncate(f"{summary.suite}.{case.category}"),
            name=_sanitize_and_truncate(case.case_id),
            time=f"{duration_s:.3f}",
        )
        _add_case_result(test, case, summary.verdict, case.case_id in problem_case_ids)


def _add_gate_result(test: Element, summary: Summary) -> None:
    """Append any reasons and next steps of the verdict, and the summary as <system-out>."""
    if reasons := [reason.sentence for reason in summary.reasons]:
        reasons += summary.next_steps
        tag = "failure" if summary.verdict == "regressed" else "error"
        _add_result_element(test, tag, " ".join([f"{summary.headline}.", *reasons]), reasons)
    lines = [summary.headline, *(caveat.sentence for caveat in summary.caveats)]
    lines += [f"{metric.name}: {metric.value} ({metric.detail})" for metric in summary.metrics]
    for breakdown in (summary.score_breakdown, summary.category_breakdown):
        for row in breakdown.rows:
            labelled_cells = map(" ".join, zip(breakdown.headers, row.cells, strict=True))
            lines.append(f"{breakdown.row_label} {row.name}: {', '.join(labelled_cells)}")
    lines += summary.notes
    SubElement(test, "system-out").text = "\n".join(map(_sanitize_and_truncate, lines))


def _add_case_result(
    test: Element, case: CaseChange, verdict: Verdict | None, is_problem: bool
) -> None:
    """Append <error>, <failure> or <skipped> to a case's test, unless it passed with no problem.

    `is_problem` is whether the case is in `Summary.problem_cases`.
    """
    if case.status == "pass" and not is_problem:
        return
    lines = [f"Input: {case.input}", f"Output: {case.after_output or ''}"]
    if case.before_output is not None:
        lines.append(f"Baseline output: {case.before_output}")
    message = f"{case.standing.capitalize()}. {case.explanation}"
    if case.status == "error" and verdict in ("regressed", "invalid"):
        _add_result_element(test, "error", message, lines)
    elif is_problem and verdict == "regressed":
        _add_result_element(test, "failure", message, lines)
    else:
        skip_reason = "It does not block" if is_problem else "It fails in the baseline too"
        _add_result_element(test, "skipped", f"{message} ({skip_reason}.)", lines)


def _add_result_element(test: Element, tag: str, message: str, body_lines: list[str]) -> None:
    element = SubElement(test, tag, message=_sanitize_and_truncate(message))
    element.text = "\n".join(map(_sanitize_and_truncate, body_lines))


def _sanitize_and_truncate(text: str) -> str:
    """Redact credentials, escape control characters and truncate to `_MAX_TEXT_CHARS`."""
    text = sanitize_text(text)
    return text if len(text) <= _MAX_TEXT_CHARS else f"{text[:_MAX_TEXT_CHARS]}…"
