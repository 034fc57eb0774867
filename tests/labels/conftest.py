import pytest

from evalkit.labels.session import LabelSession
from evalkit.records.run import RunRecord, ScoreRow, ScorerSetup, Setup, Trial

SCALE_ANCHORS = {0: "poor", 1: "fair", 2: "good"}


@pytest.fixture
def make_run(tmp_path):
    """Return a factory of runs in which case `i` has ID `str(i)` and judge verdict `verdicts[i]`.

    A verdict of None is a judge error.
    """

    def build_run(verdicts, output="reply {}".format, rubric="v1", criteria=False, repetitions=1):
        scales = {"facts": SCALE_ANCHORS, "tone": SCALE_ANCHORS} if criteria else {}
        judge = ScorerSetup(
            rubric,
            ["input", "expected"],
            "a-model",
            "Is it right?",
            scales,
            3 if criteria else None,
        )
        setup = Setup("recorded", "", [], {"judge": judge})
        run = RunRecord("run", "a:b/c", "", setup, [], repetitions=repetitions, dir=str(tmp_path))
        for index, passed in enumerate(verdicts):
            case = {"id": str(index), "input": f"question {index}", "expected": f"fact {index}"}
            case |= {"category": "odd" if index % 2 else "even", "private": "unread"}
            run.cases.append(case)
            value = None if passed is None else 4.0 * passed
            scores = [ScoreRow("judge", value, passed, f"because {index}")]
            scores += [ScoreRow(f"judge.{name}", value / 2, None, "") for name in scales]
            status = {True: "pass", False: "fail", None: "error"}[passed]
            for repetition in range(1, repetitions + 1):
                leading_fields = (
                    "run",
                    run.suite,
                    "",
                    case["id"],
                    case["category"],
                    repetition,
                    status,
                )
                run.trials.append(
                    Trial(*leading_fields, case["input"], output(index), scores=scores)
                )
        return run

    return build_run


@pytest.fixture
def label_sample():
    """Return a function that labels a run's sample, giving case `i` `human_verdicts[i]`.

    It stops after `max_labels` labels and returns the indices of the labelled cases, in order.
    """

    def answer_cards(run, human_verdicts, labeller="a", max_labels=None, **options):
        session = LabelSession(run, labeller=labeller, **options)
        labelled_indices = []
        while (card := session.current) and len(labelled_indices) != max_labels:
            labelled_indices.append(int(card.case_id))
            session.answer(human_verdicts[labelled_indices[-1]])
        return labelled_indices

    return answer_cards


@pytest.fixture(autouse=True)
def disabled_fsync(monkeypatch):
    """Disable `os.fsync` for speed: these tests save thousands of times and need no durability."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
