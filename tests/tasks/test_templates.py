"""Rendering of prompt and rubric templates with case data."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from provider import get_system_text

import evalkit as ek
from evalkit.templates.template import Template

MODEL = "claude-sonnet-5-6"
PASS_VERDICT = {"explanation": "", "verdict": "pass"}


def make_suite(task, scorer=None, **case):
    return ek.Suite([{"input": "hi", "answer": "a", **case}], task, [scorer or ek.regex(".")])


def render_template(source, **values):
    template = Template(source, "The prompt")
    template.validate_columns(values)
    return template.render(values)


@pytest.mark.parametrize(
    "placeholder",
    ["{input}", "%{input}", "${input}", "{ Input }", "{input!r}", "{input.a}", "%(input)s"],
)
def test_placeholder_in_another_template_syntax_is_rejected_before_any_call(placeholder):
    text = f"{{{{ answer }}}}\nTicket: {placeholder}"
    for use_template in (
        lambda: make_suite(ek.Prompt(MODEL, user=text)),
        lambda: make_suite(ek.Prompt(MODEL, f"Sort.\n{placeholder}")),
        lambda: make_suite(str.upper, ek.judge(text)),
        lambda: ek.Prompt(MODEL, user=text)("hi", answer="a"),
    ):
        with pytest.raises(ek.ConfigError, match=r"(?i)line 2: .* Write \{\{ input \}\}"):
            use_template()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (r"Use \boxed{answer} and {other}, GET /a/{id}", None),
        ('{"answer": 1} or {answer: string}', None),
        ("{% raw %}{answer}{% endraw %} costs ${{answer}}", "{answer} costs $4"),
    ],
)
def test_non_placeholder_braces_are_rendered_literally(source, expected):
    assert render_template(source, answer=4, id="c") == (expected or source)


BUILTIN_NAMES = ["items", "keys", "values", "get", "copy", "update", "pop", "range", "dict", "self"]
BUILTIN_NAMES += ["lipsum", "namespace", "cycler", "joiner", "loop"]
NESTED_DATA_STRATEGY = st.recursive(
    st.text() | st.integers() | st.booleans(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@pytest.mark.parametrize("name", BUILTIN_NAMES)
def test_case_data_takes_precedence_over_jinja_and_python_builtins(name):
    source = f"{{{{ {name} }}}} {{{{ cart.{name} }}}}"
    assert render_template(source, **{name: "column", "cart": {name: ["é"]}}) == 'column ["é"]'


def test_builtins_remain_callable_when_data_has_the_same_name():
    source = (
        "{% for k, v in cart.items() %}{{ k }}{{ loop.index }}{% endfor %} {{ range(range)|sum }}"
    )
    assert render_template(source, cart={"items": 0}, range=4) == "items1 6"


@pytest.mark.parametrize("user", ["{{ cart.items }}", "{{ input.title }}"])
def test_missing_key_that_matches_a_method_name_is_an_error(provider, user):
    [trial] = make_suite(ek.Prompt(MODEL, user=user), cart={"total": 1}).run()
    assert (trial.status, provider.requests) == ("error", [])


@given(NESTED_DATA_STRATEGY)
def test_tojson_does_not_escape_html_or_non_ascii_characters(value):
    assert render_template("{{ x | tojson }}", x=value) == json.dumps(value, ensure_ascii=False)


@pytest.fixture
def prompt_path():
    Path("prompts/parts").mkdir(parents=True)
    Path("prompts/policy.md").write_text('Refund {{ answer }}. {% include "parts/tone.md" %}')
    Path("prompts/parts/tone.md").write_text("Be kind.")
    Path("prompts/main.md").write_text('Rules:\n{%- include "policy.md" %}')
    return Path("prompts/main.md")


def test_included_files_are_part_of_the_prompt(provider, prompt_path):
    original_setup = make_suite(ek.Prompt(MODEL, prompt_path)).run().record.setup
    assert get_system_text(provider.requests[0]) == "Rules:Refund a. Be kind."
    assert (original_setup.texts["parts/tone.md"], original_setup.columns) == (
        "Be kind.",
        ["answer", "input"],
    )
    Path("prompts/parts/tone.md").write_text("Be curt.")
    assert (
        make_suite(ek.Prompt(MODEL, prompt_path)).plan.setup.fingerprint
        != original_setup.fingerprint
    )


def test_blame_finds_an_edit_inside_an_included_file(provider, prompt_path):
    provider.reply_handler = lambda body: "yes" if "kind" in get_system_text(body) else "no"
    cases = [{"input": f"q{n}", "answer": "a", "expected": "yes"} for n in range(4)]
    ek.Suite(cases, ek.Prompt(MODEL, prompt_path), [ek.exact()]).accept()
    Path("prompts/parts/tone.md").write_text("Be curt.")
    edited_suite = ek.Suite(cases, ek.Prompt(MODEL, prompt_path), [ek.exact()])
    assert edited_suite.check().verdict == "regressed"
    assert [edit.after for edit in edited_suite.blame().edits] == ["Be curt."]


def test_variant_resolves_includes_relative_to_the_original_prompt(provider, prompt_path):
    suite = make_suite(ek.Prompt(MODEL, prompt_path))
    suite.variant("typed", prompt="New. {% include 'parts/tone.md' %}").run()
    previous_texts = {"policy.md": "{% include 'gone.md' %}", "gone.md": "Old."}
    suite.variant("earlier", task=suite.task.with_texts(previous_texts)).run()
    assert list(map(get_system_text, provider.requests)) == ["New. Be kind.", "Rules:Old."]


def test_inline_templates_resolve_includes_relative_to_the_suite_file(provider, prompt_path):
    Path("prompts/suite.yaml").write_text(
        "cases: [{input: hi, answer: a}]\n"
        f"task: {{model: {MODEL}, user: '{{% include \"policy.md\" %}}'}}\n"
        "scorers: [judge: '{% include \"parts/tone.md\" %}']"
    )
    provider.set_replies("Hello", PASS_VERDICT)
    assert ek.Suite.load("prompts").run().pass_rate == 1
    assert provider.requests[0]["messages"][0]["content"] == "Refund a. Be kind."
    assert get_system_text(provider.requests[1]).endswith("Be kind.")


def test_rubric_inlines_its_included_files(prompt_path):
    original_judge = ek.judge(prompt_path)
    Path("prompts/parts/tone.md").write_text("Be curt.")
    assert original_judge.rubric.text == "Rules:Refund {{ answer }}. Be kind."
    assert ek.judge(prompt_path).compute_fingerprint() != original_judge.compute_fingerprint()


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("\n{% include 'nope.md' %}", r"policy.md, line 2: there is no file .*nope.md"),
        ("{% include 'policy.md' %}", "includes itself"),
        ("\n\n{{ oops", "policy.md, line 3"),
        ("{input}", "policy.md, line 1: {input} would reach"),
        ("{% include answer %}", "policy.md, line 1: only a prompt or rubric can use a file"),
        ("{% include '../notes.md' %}", "cannot be included"),
        ("{% include '.hidden' %}", "cannot be included"),
        ("{% include '/notes.md' %}", "cannot be included"),
    ],
)
def test_error_in_an_included_file_reports_that_file(prompt_path, policy, message):
    Path("prompts/policy.md").write_text(policy)
    with pytest.raises(ek.ConfigError, match=message):
        make_suite(ek.Prompt(MODEL, prompt_path))


def test_a_case_cannot_include_a_file(prompt_path):
    with pytest.raises(ek.ConfigError, match="only a prompt or rubric"):
        make_suite(str.upper, ek.judge(column="rule"), rule="{% include 'prompts/main.md' %}")
