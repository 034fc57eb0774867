import asyncio
import json
import subprocess
import sys
import threading

import pytest
from provider import FAKE_API_KEY, MockError, build_tool_use_reply

import evalkit as ek

CASES = [{"id": f"c{n}", "input": str(n), "expected": str(n)} for n in range(10)]


def make_suite(task=lambda input: input, **options):
    return ek.Suite(CASES, task, [ek.exact()], **options)


@pytest.fixture
def events():
    received_events = []
    unsubscribe = ek.subscribe(received_events.append)
    yield received_events
    unsubscribe()


def test_on_trial_gets_each_saved_trial_itself_on_the_calling_thread():
    reported_trials = []

    def on_trial(trial):
        assert threading.current_thread() is calling_thread
        assert trial.case_id in set(ek.load_run(trial.run_id).trials.case_id)
        reported_trials.append(trial)

    calling_thread = threading.current_thread()
    run = make_suite(lambda input: str(6 // int(input) * 0 + 1)).run(on_trial=on_trial)
    assert {id(trial) for trial in reported_trials} == {id(trial) for trial in run}
    assert {json.loads(json.dumps(trial.to_dict()))["status"] for trial in reported_trials} == {
        "pass",
        "fail",
        "error",
    }


def test_serial_run_waits_for_on_trial_and_stops_if_it_raises(events):
    steps = []

    def on_trial(trial):
        steps.append("told")
        if trial.case_id == "c2":
            raise LookupError("enough")

    suite = make_suite(lambda input: steps.append("task") or input)
    with pytest.raises(LookupError, match="enough"):
        suite.run(id="r", concurrency=1, on_trial=on_trial)
    assert steps == ["task", "told"] * 3
    assert (len(ek.load_run("r").trials), ek.load_run("r").complete) == (3, False)
    assert (events[-1].kind, events[-1].completed, type(events[-1].exception)) == (
        "run",
        3,
        LookupError,
    )


def test_events_report_completed_and_total_trial_counts(events):
    run = make_suite(lambda input: str(1 // int(input))).run(only=["c0", "c1"], repetitions=2)
    assert [(event.kind, event.completed) for event in events] == [
        *(("trial", n) for n in (1, 2, 3, 4)),
        ("run", 4),
    ]
    assert {(event.run_id, event.total) for event in events} == {(run.id, 4)}
    assert sum(isinstance(event.exception, ZeroDivisionError) for event in events) == 2
    assert all(event.duration_s > 0 for event in events)


def test_configuration_errors_come_before_any_event(events):
    with pytest.raises(ek.ConfigError):
        make_suite().start(only="nothing")
    assert not events


def test_a_broken_subscriber_does_not_stop_the_run(caplog):
    unsubscribe = ek.subscribe(lambda event: 1 / 0)
    assert make_suite().run().complete
    unsubscribe()
    assert "ZeroDivisionError" in caplog.text


def test_handle_supports_progress_partial_results_and_cancellation():
    three_trials_done = threading.Event()
    calls = []

    async def block_on_fourth_call(input):
        calls.append(input)
        if len(calls) == 4:
            three_trials_done.set()
            await asyncio.sleep(60)
        return input

    suite = make_suite(block_on_fourth_call)
    handle = suite.start(concurrency=1)
    assert three_trials_done.wait(30)
    assert (handle.completed, handle.total, handle.done) == (3, 10, False)
    assert handle.partial().trials.case_id.tolist() == ["c0", "c1", "c2"]
    handle.cancel()
    assert not handle.result(30).complete
    assert suite.run(resume=handle.id).pass_rate == 1
    assert len(calls) == 4 + 7


def test_arun_uses_the_callers_loop():
    async def run_suite():
        loop = asyncio.get_running_loop()
        reported_trials = []

        async def echo_if_on_callers_loop(input):
            return input * (asyncio.get_running_loop() is loop)

        async def on_trial(trial):
            reported_trials.append(trial)

        return (await make_suite(echo_if_on_callers_loop).arun(on_trial=on_trial)).pass_rate, len(
            reported_trials
        )

    assert asyncio.run(run_suite()) == (1, 10)


def test_jupyter_kernel_reuses_an_async_client_across_runs_and_clears_the_progress_bar(provider):
    import nbclient
    import nbformat

    setup_cell = f"""
import asyncio, anthropic, evalkit as ek
client = anthropic.AsyncAnthropic(max_retries=0)
loop = asyncio.get_running_loop()
def get_asyncio_internals():
    return asyncio.run, asyncio.Task, type(loop).run_until_complete, type(loop)._run_once
original_internals = get_asyncio_internals()
async def call_model(input):
    messages = [dict(role="user", content=input)]
    return await client.messages.create(model="claude-haiku-5-5", max_tokens=9, messages=messages)
suite = ek.Suite({CASES!r}, call_model, [ek.exact()])
"""
    compare_cell = "print(original_internals == get_asyncio_internals())"
    slow_run_cell = (
        "run = suite.variant('slow', task=lambda input: asyncio.sleep(0.8, input)).run()"
    )
    cells = [
        setup_cell,
        *["print(suite.run(progress=False).pass_rate)"] * 2,
        compare_cell,
        slow_run_cell,
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=120).execute()
    assert [cell.outputs[0].text.strip() for cell in notebook.cells[1:4]] == [
        "1.0",
        "1.0",
        "True",
    ]
    # The progress bar is cleared, and the notebook contains no widget state.
    [progress_output] = notebook.cells[-1].outputs
    assert (set(progress_output.data.values()), notebook.metadata.get("widgets")) == ({""}, None)


TRACING_SCRIPT = """
import json, sys, anthropic, evalkit as ek
from opentelemetry import _logs, trace
from opentelemetry.sdk._logs import LoggerProvider, export
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

tracer_provider = TracerProvider()
trace.set_tracer_provider(tracer_provider)
span_exporter = InMemorySpanExporter()
tracer_provider.add_span_processor(SimpleSpanProcessor(span_exporter))
logger_provider = LoggerProvider()
_logs.set_logger_provider(logger_provider)
log_exporter = export.InMemoryLogRecordExporter()
logger_provider.add_log_record_processor(export.SimpleLogRecordProcessor(log_exporter))
def raise_error() -> str:
    raise ValueError("PRIVATE")
cases = [{"id": key, "input": "PRIVATE"} for key in "ab"]
bedrock = anthropic.AnthropicBedrock(base_url=sys.argv[1], api_key=sys.argv[2], aws_region="here")
task = ek.Prompt("claude-sonnet-5-6", tools=[raise_error], client=bedrock)
with tracer_provider.get_tracer("app").start_as_current_span("job"):
    ek.Suite(cases, task, [ek.judge("Ok")], name="s").run(id="r1", concurrency=1)
spans = [json.loads(span.to_json()) for span in span_exporter.get_finished_spans()][:-1]
logs = [json.loads(record.to_json()) for record in log_exporter.get_finished_logs()]
print(json.dumps([spans, logs]))
"""


def test_each_trial_is_its_own_trace_with_tokens_once_and_no_content(provider):
    provider.set_replies(
        build_tool_use_reply("raise_error"),
        "PRIVATE",
        {"explanation": "PRIVATE", "verdict": "pass"},
        MockError(400, "PRIVATE"),
    )
    # Use a subprocess, because the global tracer provider can be set only once per process.
    stdout = subprocess.check_output(
        [sys.executable, "-c", TRACING_SCRIPT, provider.url, FAKE_API_KEY], text=True
    )
    assert "PRIVATE" not in stdout
    spans, [event] = json.loads(stdout)
    span_names_by_id = {span["context"]["span_id"]: span["name"] for span in spans}
    first_case_spans = [span for span in spans if span["attributes"]["evalkit.case.id"] == "a"]
    assert [
        (span_names_by_id.get(span["parent_id"]), span["name"]) for span in first_case_spans
    ] == [
        ("perform", "chat claude-sonnet-5-6"),
        ("perform", "execute_tool raise_error"),
        ("perform", "chat claude-sonnet-5-6"),
        ("invoke_workflow s", "perform"),
        ("evaluate", "chat claude-haiku-5-5"),
        ("invoke_workflow s", "evaluate"),
        (None, "invoke_workflow s"),
    ]
    workflow_attributes = first_case_spans[-1]["attributes"]
    assert workflow_attributes["gen_ai.agent.name"] == "s"
    assert "gen_ai.workflow.name" not in workflow_attributes
    assert len({span["context"]["trace_id"] for span in spans}) == 2
    assert {
        (span["attributes"]["evalkit.run.id"], span["attributes"]["evalkit.repetition"])
        for span in spans
    } == {("r1", 1)}
    assert sum(span["attributes"].get("gen_ai.usage.output_tokens", 0) for span in spans) == 30
    assert spans[-1]["status"]["status_code"] == "ERROR"
    assert {headers["x-evalkit-run-id"] for headers in provider.request_headers} == {"r1"}
    chat_attributes = [span["attributes"] for span in spans if span["name"].startswith("chat")]
    providers = [chat["gen_ai.provider.name"] for chat in chat_attributes]
    assert providers == ["aws.bedrock", "aws.bedrock", "anthropic", "aws.bedrock"]
    assert "error.type" in chat_attributes[-1]
    assert (event["event_name"], span_names_by_id[event["span_id"]]) == (
        "gen_ai.evaluation.result",
        "perform",
    )
    assert event["attributes"].items() >= {
        ("gen_ai.evaluation.name", "judge"),
        ("gen_ai.evaluation.score.value", 1),
        ("gen_ai.evaluation.score.label", "pass"),
        ("gen_ai.response.id", "msg_1"),
    }
