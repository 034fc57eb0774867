"""`retrieval` against trec_eval, `faithful`, and the example that uses them."""

import pandas as pd
import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st
from provider import get_user_text
from scoring_helpers import run_scorer

import evalkit as ek

DOCUMENT_IDS = st.sampled_from("abcdefgh")


def assert_equals_trec_eval(rankings, grades, k):
    cases = [
        {"id": query_id, "output": ranking, "expected_sources": grades[query_id]}
        for query_id, ranking in rankings.items()
    ]
    scores = ek.Suite(cases, ek.Recorded(), ek.retrieval(k)).run().scores
    actual_scores = scores.pivot(index="case_id", columns="scorer", values="value")
    trec_measures = {"recall": f"recall_{k}", "precision": f"P_{k}", "ndcg": f"ndcg_cut_{k}"}
    trec_measures["mrr"] = "recip_rank"
    trec_run = {
        query_id: {document_id: -rank for rank, document_id in enumerate(ranking[:k])}
        for query_id, ranking in rankings.items()
    }
    reference_scores = pytrec_eval.RelevanceEvaluator(grades, set(trec_measures.values())).evaluate(
        trec_run
    )
    for name, measure in trec_measures.items():
        expected_scores = {
            query_id: metrics[measure] for query_id, metrics in reference_scores.items()
        }
        assert actual_scores[f"retrieval.{name}"].to_dict() == pytest.approx(expected_scores)


@given(
    st.lists(DOCUMENT_IDS, min_size=1, unique=True),
    st.dictionaries(DOCUMENT_IDS, st.integers(0, 3)).filter(lambda grades: any(grades.values())),
    st.integers(1, 9),
)
def test_retrieval_equals_trec_eval(ranking, grades, k):
    assert_equals_trec_eval({"q": ranking}, {"q": grades}, k)


def test_retrieval_equals_trec_eval_on_banking77(public_data):
    """Use every tenth message as a query. Other messages with the same intent are relevant."""
    frame = pd.read_csv(public_data / "banking77" / "test.csv").iloc[::4].rename(index=str)
    vectors = ek.embed(frame.text.tolist())
    rankings, grades = {}, {}
    for row_index, (query_id, intent) in list(enumerate(frame.category.items()))[::10]:
        nearest = frame.index[(-vectors @ vectors[row_index]).argsort()].drop(query_id)
        rankings[query_id] = nearest[:20].tolist()
        grades[query_id] = dict.fromkeys(frame.index[frame.category == intent].drop(query_id), 1)
    assert_equals_trec_eval(rankings, grades, 5)


@pytest.mark.parametrize(
    ("sources", "expected", "recall", "status"),
    [
        ([{"id": 7, "text": "t"}], "7", 1, "pass"),
        (["x", "x", "a"], ["a"], 1, "pass"),
        (["a", "b"], '["a", "b", "c", "d"]', 0.5, "pass"),  # the maximum recall at k=2
        (["a", "x", "b"], ["a", "b"], 0.5, "fail"),
        ([], "a", 0, "fail"),
        (None, "a", 0, "fail"),
    ],
)
def test_retrieval_accepts_common_source_formats(sources, expected, recall, status):
    scorer = ek.retrieval(field="sources", k=2)
    trial = run_scorer(scorer, {"sources": sources}, expected_sources=expected)
    assert (trial.status, trial.scores[1].value) == (status, recall)


def test_retrieval_suggests_a_fix_for_unparseable_sources():
    assert (
        "sources.doc_id" in run_scorer(ek.retrieval(), [{"url": "a"}], expected_sources="a").error
    )
    [score, *_] = run_scorer(ek.retrieval(), ["a", "b"], expected_sources="a, b").scores
    assert "written as a list" in score.reason


@pytest.fixture
def faithfulness_provider(provider):
    """A mock judge that treats each sentence as a claim, supported if the context contains it."""

    def build_claims_reply(body):
        context, output = (
            get_user_text(body).split(f"<{tag}-")[1] for tag in ("context", "output")
        )
        context = context.split("</context")[0]
        sentences = [
            sentence for sentence in output.splitlines()[1].split(". ") if "know" not in sentence
        ]
        return {
            "claims": [
                {"claim": sentence, "supported": sentence in context} for sentence in sentences
            ]
        }

    provider.reply_handler = build_claims_reply
    return provider


def test_faithful_lists_unsupported_claims(faithfulness_provider):
    scorer = ek.faithful("passages", field="answer")
    output = {"answer": "It is free. It flies. It sings", "passages": ["It is free"]}
    [score] = run_scorer(scorer, output).scores
    assert (score.passed, score.value) == (False, pytest.approx(1 / 3))
    assert score.reason == "2 of 3 claims unsupported: “It flies”; “It sings”"
    assert run_scorer(scorer, output | {"answer": "I don't know"}).status == "pass"
    assert run_scorer(ek.faithful("passages"), "It flies", passages="It flies").status == "pass"
    assert "Did you mean" in run_scorer(scorer, {"answer": "a", "passage": "a"}).scores[0].reason


def test_faithful_rejects_an_ambiguous_context(faithfulness_provider):
    output = {"answer": "It flies", "context": "It is free"}
    assert (
        "output.context"
        in run_scorer(ek.faithful(field="answer"), output, context="It flies").error
    )
    output_context_scorer = ek.faithful("output.context", field="answer")
    assert run_scorer(output_context_scorer, output, context="It flies").status == "fail"
    with pytest.raises(ek.ConfigError, match="field: answer"):
        run_scorer(ek.faithful(), output)


def test_faithful_supports_labelling_and_is_skipped_when_judges_are_disabled(faithfulness_provider):
    cases = [
        {"input": index, "context": "Yes", "output": "Yes" if index % 2 else "No"}
        for index in range(20)
    ]
    suite = ek.Suite(cases, ek.Recorded(), [ek.faithful(), ek.regex(".")], name="rag")
    assert set(suite.run(judges=False).scores.scorer) == {"regex"}
    run = suite.run()
    run.export_labels("sheet.csv", size=20)
    sheet = pd.read_csv("sheet.csv")
    assert set(sheet.context) == {"Yes"} and "supported by the context" in sheet.rubric[0]
    sheet.assign(passed=sheet.output).to_csv("sheet.csv", index=False)
    run.import_labels("sheet.csv", labeller="test")
    assert (run.agreement().n, run.agreement().kappa) == (20, 1)
    assert run.trials.judge_cost_usd.gt(0).all()


@pytest.mark.parametrize(
    ("old_code", "new_code", "expected_headline"),
    [
        ("", "", "Passed"),
        ("[:TOP_K]]", "[:TOP_K][::-1]]", "Regressed in “retrieval.mrr” and “retrieval.ndcg”"),
    ],
)
def test_example_suite_headline_reports_a_retrieval_only_regression(
    examples, old_code, new_code, expected_headline
):
    bot_path = examples / "help-centre" / "bot.py"
    bot_path.write_text(bot_path.read_text().replace(old_code, new_code))
    check = ek.Suite.load(bot_path.parent).check()
    assert (check.headline, check.run.totals["passed"]) == (expected_headline, 44)


def test_example_claude_suite_fails_only_faithful_on_an_unsupported_answer(
    examples, faithfulness_provider
):
    judge_handler = faithfulness_provider.reply_handler
    faithfulness_provider.reply_handler = lambda body: (
        judge_handler(body) if "output_config" in body else "It is $39 a month"
    )
    [trial] = ek.Suite.load(examples / "help-centre" / "claude.yaml").run(only="billing-02")
    assert [score.scorer for score in trial.scores if score.passed is False] == ["faithful"]
