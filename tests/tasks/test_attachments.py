import base64
import json
import random
from pathlib import Path

import anthropic
import openai
import pandas as pd
import pytest
from PIL import Image
from pypdf import PdfWriter

import evalkit as ek

HAIKU = "claude-haiku-4-5"
PASS_VERDICT = {"explanation": "", "verdict": "pass"}


def write_image(path, side_pixels=40, seed=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.frombytes(
        "RGB", (side_pixels, side_pixels), random.Random(seed).randbytes(3 * side_pixels**2)
    ).save(path)


def write_pdf(path, pages=1, padding_bytes=0, encryption=None, user_password=""):
    writer = PdfWriter()
    for _ in range(pages):
        writer.add_blank_page(72, 72)
    if padding_bytes:
        writer.add_attachment("padding", random.Random(0).randbytes(padding_bytes))
    if encryption:
        writer.encrypt(user_password, "owner", algorithm=encryption)
    writer.write(path)


def read_base64(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


@pytest.fixture
def cases_path():
    write_image("data/scans/a.png")
    write_pdf("data/scans/b.pdf")
    case = {"id": "one", "input": "Total?", "attachments": ["scans/a.png", "scans/b.pdf"]}
    Path("data/cases.jsonl").write_text(json.dumps(case))
    return Path("data/cases.jsonl")


@pytest.mark.parametrize(
    ("model", "block_types"),
    [
        (HAIKU, ["image", "document", "text"]),
        ("openai:gpt-4o-mini", ["image_url", "file", "text"]),
        ("openai-responses:gpt-4o-mini", ["input_image", "input_file", "input_text"]),
    ],
)
@pytest.mark.filterwarnings("ignore:judge is judged by")
def test_files_reach_the_model_and_the_judge_as_content(provider, cases_path, model, block_types):
    provider.set_replies("12", PASS_VERDICT)
    [trial] = ek.Suite(cases_path, ek.Prompt(model), ek.judge("Right.", model=model), dir=".").run()
    assert (trial.status, len(provider.requests)) == ("pass", 2), trial.error
    for body in provider.requests:
        image, document, text = content = (body.get("messages") or body["input"])[-1]["content"]
        assert [block["type"] for block in content] == block_types and len(text["text"]) < 200
        assert read_base64("data/scans/a.png") in json.dumps(image)
        assert read_base64("data/scans/b.pdf") in json.dumps(document)


def test_judge_omits_attachments_when_disabled(provider, cases_path):
    provider.reply_handler = lambda body: PASS_VERDICT
    ek.Suite(cases_path, lambda: "12", ek.judge("Polite.", attachments=False)).run()
    assert isinstance(provider.requests[0]["messages"][0]["content"], str)


def test_faithful_uses_attachments_as_its_context(provider, cases_path):
    provider.reply_handler = lambda body: {"claims": []}
    assert ek.Suite(cases_path, lambda: "12", ek.faithful("attachments")).run().pass_rate == 1
    assert len(provider.requests[0]["messages"][0]["content"]) == 3


def test_function_task_receives_path_like_attachments(provider, cases_path):
    def describe_attachments(attachments):
        provider.reply_handler = lambda body: body["messages"][0]["content"][0]["type"]
        nested_reply = ek.Prompt(HAIKU)(attachments=str(attachments[1].path))
        return [Image.open(attachments[0]).size, attachments[1].media_type, nested_reply]

    [trial] = ek.Suite(cases_path, describe_attachments, ek.regex(".")).run()
    assert json.loads(trial.output) == [[40, 40], "application/pdf", "document"]


def test_http_task_receives_attachments_as_json(provider, cases_path):
    provider.routes["/read"] = lambda body: json.dumps(body["attachments"][0])
    [trial] = ek.Suite(cases_path, ek.Http(f"{provider.url}/read"), ek.regex(".")).run()
    expected_attachment = {
        "name": "a.png",
        "media_type": "image/png",
        "base64": read_base64("data/scans/a.png"),
    }
    assert json.loads(trial.output) == expected_attachment


def test_cases_that_differ_only_in_their_files_keep_their_ids(provider):
    provider.reply_handler = lambda body: "ok"
    for name in "abc":
        write_image(f"{name}.jpg", seed=name)

    def get_case_ids(names, **columns):
        rows = [{"attachments": f"{name}.jpg", **columns} for name in names]
        run = ek.Suite(rows, ek.Prompt(HAIKU, "Read it."), ek.regex(".")).run()
        assert run.pass_rate == 1
        return [trial.case_id for trial in run]

    assert get_case_ids("bc") == get_case_ids("abc")[1:]
    assert get_case_ids("bc", input="What?") == get_case_ids("abc", input="What?")[1:]


def test_attachment_content_affects_cache_and_baseline_but_is_not_stored(provider, cases_path):
    provider.reply_handler = lambda body: "12"

    def make_suite():
        return ek.Suite(cases_path, ek.Prompt(HAIKU), ek.regex("."))

    make_suite().accept()
    make_suite().run()
    assert make_suite().run().trials.cached.all() and make_suite().check().verdict == "pass"
    base64_prefix = read_base64("data/scans/a.png")[:200].encode()
    stored_paths = [*Path(".evalkit").rglob("*.*"), *Path("data").glob("*.jsonl")]
    assert len(stored_paths) > 2 and not any(
        base64_prefix in path.read_bytes() for path in stored_paths
    )
    stale_suite = make_suite()
    write_image("data/scans/a.png", seed=1)
    assert "has changed since" in stale_suite.run(cache=False).trials.error[0]
    assert not make_suite().run().trials.cached.any()
    assert make_suite().check().verdict == "invalid"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.png", None, "could not be read"),
        ("sheet.xlsx", b"PK\x03\x04", "is not a PNG, JPEG, GIF, WebP or PDF"),
        ("big.png", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("cut.pdf", b"%PDF-1.7 and no more", "is damaged"),
        ("none", None, "If these are not files"),
    ],
)
def test_invalid_attachment_error_names_the_line_and_column(name, content, message):
    write_image("good.png")
    if content:
        Path(name).write_bytes(content)
    Path("cases.csv").write_text(f"input,attachments\na,good.png\nb,{name}\n")
    with pytest.raises(ek.DataError, match=f"cases.csv, line 3, column attachments: .*{message}"):
        ek.Suite("cases.csv", lambda: "", ek.regex("."))


def test_template_renders_attachment_names_without_directories(provider, cases_path):
    user = "{{ attachments }} {{ attachments | join('+') }} {{ attachments[1].media_type }}"
    provider.set_replies("12", PASS_VERDICT)
    judge = ek.judge("Cites {{ attachments[0] }}.", model="claude-opus-4-5")
    ek.Suite(cases_path, ek.Prompt(HAIKU, user=user), judge).run()
    task_request, judge_request = map(json.dumps, provider.requests)
    assert json.dumps('["a.png", "b.pdf"] a.png+b.pdf application/pdf') in task_request
    assert "Cites a.png." in judge_request and "scans" not in task_request + judge_request


def test_loading_and_running_read_a_file_once(cases_path, monkeypatch):
    read_bytes = Path.read_bytes
    names = []
    monkeypatch.setattr(
        Path, "read_bytes", lambda path: names.append(path.name) or read_bytes(path)
    )
    write_image("c.png")
    assert ek.Attachment.read("c.png").dimensions == (40, 40)
    ek.Suite(cases_path, lambda attachments: attachments[0].name, ek.regex("a")).run()
    assert [names.count(name) for name in ("a.png", "b.pdf", "c.png")] == [1, 1, 1]


def test_added_cases_use_attachment_paths_relative_to_the_cases_file(cases_path):
    write_image("inbox/c.png")
    write_image("inbox/d.png")
    Path("inbox/votes.csv").write_text("input,attachments,vote\nTotal?,c.png,down\n")

    def make_suite():
        return ek.Suite(cases_path, lambda input, attachments: "12", ek.regex("12"))

    make_suite().add("inbox/votes.csv")
    make_suite().add({"input": "Total?", "attachments": Path("inbox/d.png").resolve()})
    added = [json.loads(line)["attachments"] for line in cases_path.read_text().splitlines()[1:]]
    assert added == [["../inbox/c.png"], ["../inbox/d.png"]]
    assert len(make_suite().add("inbox/votes.csv").duplicates) == 1
    assert make_suite().run().pass_rate == 1


def test_a_case_with_a_missing_file_is_not_added(cases_path):
    original_text = cases_path.read_text()
    with pytest.raises(ek.DataError, match="Nothing was added"):
        ek.Suite(cases_path, lambda: "", ek.regex(".")).add(
            {"input": "b", "attachments": ["no.png"]}
        )
    assert cases_path.read_text() == original_text


@pytest.mark.parametrize(
    ("name", "message"), [("wide.png", "8001 pixels"), ("long.pdf", "601 pages")]
)
def test_a_file_past_the_providers_limit_stops_the_run_before_any_call(provider, name, message):
    Image.new("1", (8001, 1)).save("wide.png")
    write_pdf("long.pdf", pages=601)
    rows = [{"input": "fine"}, {"id": "big", "input": "?", "attachments": name}]
    for task, scorer in [(ek.Prompt(HAIKU), ek.regex(".")), (lambda: "a", ek.judge("Right."))]:
        with pytest.raises(ek.ConfigError, match=f"Case big cannot be sent to .*{message}"):
            ek.Suite(rows, task, scorer).run()
    assert not provider.requests


def validate_limits(model, file_names):
    suite = ek.Suite([{"attachments": file_names}], ek.Prompt(model), ek.regex("."))
    suite.plan.validate_attachment_limits()


@pytest.mark.parametrize(
    "model",
    [
        HAIKU,
        "foundry:claude-haiku-4-5",
        "vertex:claude-haiku-4-5@20251001",
        "bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0",
    ],
)
def test_model_with_a_200k_context_window_is_limited_to_100_pages(model):
    write_pdf("long.pdf", pages=100)
    write_image("a.png")
    validate_limits(model, ["long.pdf"])
    with pytest.raises(ek.ConfigError, match="101 pages and images, and the limit is 100"):
        validate_limits(model, ["long.pdf", "a.png"])


@pytest.mark.parametrize(
    "model", ["claude-sonnet-5-6", "bedrock:us.anthropic.claude-sonnet-5-6", "foundry:deployment"]
)
def test_model_with_a_long_or_unknown_context_window_is_limited_to_600_pages(model):
    write_pdf("long.pdf", pages=300)
    validate_limits(model, ["long.pdf"] * 2)
    with pytest.raises(ek.ConfigError, match="900 pages and images, and the limit is 600"):
        validate_limits(model, ["long.pdf"] * 3)


def test_more_than_20_images_are_limited_to_2000_pixels():
    Image.new("1", (2001, 1)).save("wide.png")
    Image.new("1", (2000, 1)).save("narrow.png")
    validate_limits(HAIKU, ["wide.png"] * 20)
    validate_limits(HAIKU, ["narrow.png"] * 21)
    with pytest.raises(ek.ConfigError, match=r"wide\.png .* over 2000 .* more than 20 images"):
        validate_limits(HAIKU, ["narrow.png"] * 20 + ["wide.png"])


@pytest.mark.parametrize(
    ("prefix", "file_count", "limit_mb"), [("bedrock", 16, 20), ("vertex", 23, 30)]
)
def test_cloud_providers_have_lower_request_size_limits(prefix, file_count, limit_mb):
    write_pdf("a.pdf", padding_bytes=1_000_000)
    validate_limits(HAIKU, ["a.pdf"] * file_count)
    with pytest.raises(ek.ConfigError, match=f"MB in base64, and the limit is {limit_mb}"):
        validate_limits(f"{prefix}:{HAIKU}", ["a.pdf"] * file_count)


@pytest.mark.parametrize("encryption", ["RC4-128", "AES-128", "AES-256"])
def test_pdf_with_an_empty_password_loads_but_is_not_sent_to_claude(provider, encryption):
    write_pdf("a.pdf", pages=2, encryption=encryption)
    cases = [{"attachments": "a.pdf"}]
    suite = ek.Suite(cases, lambda attachments: attachments[0].page_count, ek.regex("^2$"))
    assert suite.run().pass_rate == 1
    with pytest.raises(ek.ConfigError, match=r"a\.pdf is encrypted"):
        ek.Suite(cases, ek.Prompt(HAIKU), ek.regex(".")).run()
    assert not provider.requests


def test_password_protected_pdf_is_rejected_on_load():
    write_pdf("a.pdf", encryption="AES-256", user_password="secret")
    with pytest.raises(ek.DataError, match=r"a\.pdf requires a password"):
        ek.Attachment.read("a.pdf")


@pytest.mark.parametrize("prefix", [b"\r\n", b"\xef\xbb\xbf", b"Content-Type: x\n" * 60])
def test_pdf_with_bytes_before_its_header_loads_unchanged(prefix, caplog):
    write_pdf("a.pdf", pages=2)
    contents = prefix + Path("a.pdf").read_bytes()
    Path("a.pdf").write_bytes(contents)
    attachment = ek.Attachment.read("a.pdf")
    assert (attachment.page_count, attachment.data, caplog.text) == (2, contents, "")


def test_image_with_a_pdf_header_in_its_metadata_is_an_image():
    Image.new("RGB", (4, 4)).save("a.jpg", comment="Converted from %PDF-1.7")
    assert ek.Attachment.read("a.jpg").media_type == "image/jpeg"


def test_large_image_is_estimated_at_the_maximum_image_tokens():
    Image.new("1", (4000, 3000)).save("photo.png")
    task = ek.Prompt("claude-sonnet-5-6", max_tokens=1)
    suite = ek.Suite([{"attachments": "photo.png"}], task, ek.regex("."))
    assert suite.estimate().cost_usd == pytest.approx(4784 * 2 / 1e6, rel=0.02)


def send_pdf_with_prompt(attachments):
    return ek.Prompt(HAIKU, max_tokens=9)(attachments=attachments)


def send_pdf_to_messages_api(attachments):
    source = {"type": "base64", "media_type": "application/pdf", "data": attachments[0].base64}
    turn = {"role": "user", "content": [{"type": "document", "source": source}]}
    return anthropic.Anthropic().messages.create(model=HAIKU, max_tokens=9, messages=[turn])


def send_pdf_to_chat_api(attachments):
    block = {"type": "file", "file": {"filename": "a.pdf", "file_data": attachments[0].data_url}}
    return openai.OpenAI(api_key="dummy").chat.completions.create(
        model="gpt-5", max_completion_tokens=16, messages=[{"role": "user", "content": [block]}]
    )


def send_pdf_to_responses_api(attachments):
    block = {"type": "input_file", "filename": "a.pdf", "file_data": attachments[0].data_url}
    return openai.OpenAI(api_key="dummy").responses.create(
        model="gpt-5", max_output_tokens=16, input=[{"role": "user", "content": [block]}]
    )


@pytest.mark.parametrize(
    "task",
    [
        send_pdf_with_prompt,
        send_pdf_to_messages_api,
        send_pdf_to_chat_api,
        send_pdf_to_responses_api,
    ],
)
def test_pdf_is_budgeted_once_by_its_page_count_and_not_its_size(provider, task):
    """Two pages reserve $0.016 on Claude and $0.020 on GPT-5, so twice that exceeds the budget."""
    provider.reply_handler = lambda body: "ok"
    write_pdf("many_pages.pdf", pages=50)
    write_pdf("many_bytes.pdf", pages=2, padding_bytes=1_000_000)

    def run_with_budget(file_name):
        return ek.Suite([{"attachments": file_name}], task, ek.regex("ok")).run(budget_usd=0.03)

    with pytest.raises(ek.RunStopped):
        run_with_budget("many_pages.pdf")
    assert not provider.requests
    assert run_with_budget("many_bytes.pdf").pass_rate == 1


def test_estimates_and_budgets_include_attachment_tokens(provider):
    write_pdf("long.pdf", pages=50)
    task = ek.Prompt(HAIKU, max_tokens=10)
    suite = ek.Suite([{"attachments": "long.pdf"}], task, ek.regex("."))
    assert suite.estimate().cost_usd == pytest.approx(50 * 3000 / 1e6, rel=0.01)
    with pytest.raises(ek.RunStopped):
        suite.run(budget_usd=0.1)
    assert not provider.requests


def test_an_apps_own_image_is_budgeted_as_an_image(provider):
    write_image("photo.png", side_pixels=500)
    provider.reply_handler = lambda body: "ok"

    def send_image(attachments):
        [attachment] = attachments
        source = {"type": "base64", "media_type": attachment.media_type, "data": attachment.base64}
        turn = {"role": "user", "content": [{"type": "image", "source": source}]}
        return anthropic.Anthropic().messages.create(model=HAIKU, max_tokens=9, messages=[turn])

    assert (
        ek.Suite([{"attachments": "photo.png"}], send_image, ek.regex("."))
        .run(budget_usd=0.5)
        .pass_rate
    )


def test_dataframe_of_cases_resolves_attachments_relative_to_its_source_file(cases_path):
    write_image("scans/a.png", seed=1)  # A different file with the same relative path.

    def make_suite(source):
        return ek.Suite(source, lambda attachments: str(attachments[0]), ek.contains("scans"))

    frames = [ek.load_cases(cases_path), ek.load_cases("**/*.jsonl"), make_suite(cases_path).cases]
    for frame in [*frames, make_suite(cases_path).run().cases]:
        [trial] = make_suite(frame[frame.id == "one"]).run()
        assert trial.output == str(Path("data/scans/a.png").resolve())


def test_case_without_input_is_displayed_by_its_attachment_names(provider):
    write_image("a.png")
    provider.reply_handler = lambda body: "x"
    cases = [{"attachments": "a.png"}, {"input": "Hello"}]
    run = ek.Suite(cases, ek.Prompt(HAIKU), ek.contains("x")).run()
    assert (run.trials.input.tolist(), run.pass_rate) == (["a.png", "Hello"], 1)


def test_attachment_paths_survive_label_export_import_and_conversion_to_cases(provider):
    for seed, name in enumerate(["data/a.png", "data/b.png"]):
        write_image(name, seed=seed)
    cases_path = Path("data/cases.csv")
    cases_path.write_text("input,attachments,expected\nWhat?,a.png,a\nWhat?,b.png,b\n")
    provider.reply_handler = lambda body: "cat"
    suite = ek.Suite(cases_path, ek.Prompt(HAIKU), ek.exact(), dir=".")
    run = suite.run()
    run.export_labels("sheet.csv", "exact")
    sheet = pd.read_csv("sheet.csv").assign(passed="yes")
    assert sheet.attachments.str.contains("data/b.png").sum() == 1
    sheet.to_csv("sheet.csv", index=False)
    run.import_labels("sheet.csv", labeller="me")
    cases_path.write_text("input,attachments,expected\nWhat?,a.png,a\n")
    added, duplicates = suite.add("cases.labels.jsonl")
    assert ([case["attachments"] for case in added], len(duplicates)) == ([["b.png"]], 1)
