"""Measure how often the corrected pass rate's 95% interval contains the true pass rate.

Usage: python benchmarks/corrected_rate_coverage.py [DRAWS]

Each draw samples 60 labels with the library's sampler, and passes them to its estimator.
Exits 1 if any coverage is below 93%.
"""

import json
import os
import random
import sys
from collections.abc import Sequence
from math import sqrt
from pathlib import Path
from statistics import fmean

from evalkit.labels.judge_agreement import build_strata
from evalkit.labels.sampling import Population, Sample, compute_inclusion_probabilities
from evalkit.records.run import RunRecord, ScoreRow, ScorerSetup, Setup, Trial
from evalkit.stats.corrected_rate import adjust_for_unjudged, estimate_corrected_rate
from evalkit.stats.rates import Z_95

LABEL_COUNT = 60
OUTPUT_COUNT = 1000
MIN_COVERAGE = 0.93
JUDGE_ACCURACIES = [(0.98, 0.95), (0.9, 0.8), (0.75, 0.6), (0.99, 0.3)]  # TPR and TNR
# A name, and the probability that a judge call fails on a good output and on a bad one.
ERROR_SCENARIOS = [
    ("5% of calls failed", 0.05, 0.05),
    ("half of the calls failed", 0.5, 0.5),
    ("half failed, on bad outputs only", 0.0, 0.5),
]
DEFAULT_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
DATA_DIRECTORY = Path(os.environ.get("EVALKIT_PUBLIC_DATA", DEFAULT_DATA_DIRECTORY))
NQ301_PATH = DATA_DIRECTORY / "nq301" / "judgments.jsonl"


def build_population(verdicts: Sequence[bool | None]) -> Population:
    """Build a population with one output per verdict. None represents a failed judge call."""
    trials = []
    for index, passed in enumerate(verdicts):
        score = ScoreRow("judge", None if passed is None else float(passed), passed, "")
        trials.append(Trial("run", "suite", "", str(index), "", 1, output="", scores=[score]))
    setup = Setup("recorded", "", [], {"judge": ScorerSetup("", [])})
    cases = [{"id": trial.case_id} for trial in trials]
    return Population(RunRecord("run", "suite", "", setup, cases, trials))


def simulate_verdicts(truths: list[bool], tpr: float, tnr: float, seed: int = 0) -> list[bool]:
    """Simulate a judge that has the true positive rate `tpr` and true negative rate `tnr`."""
    rng = random.Random(seed)
    return [rng.random() < (tpr if passed else 1 - tnr) for passed in truths]


def inject_errors(verdicts: list[bool], probabilities: list[float]) -> list[bool | None]:
    """Replace each verdict with None, with the corresponding probability."""
    rng = random.Random(2)
    pairs = zip(verdicts, probabilities, strict=True)
    return [None if rng.random() < probability else verdict for verdict, probability in pairs]


def measure_coverage(
    name: str,
    truths: list[bool],
    verdicts: Sequence[bool | None],
    draw_count: int,
    sampling_verdicts: list[bool] | None = None,
) -> float:
    """Print one table row, and return the fraction of intervals that contain the true rate.

    `sampling_verdicts` are a previous rubric's verdicts, by which the labels were stratified.
    """
    population = build_population(verdicts)
    true_rate = fmean(truths)
    sampled_population = build_population(sampling_verdicts) if sampling_verdicts else population
    results = []
    for seed in range(draw_count):
        sample = Sample(sampled_population, LABEL_COUNT, seed=seed)
        labels = [
            sample.build_label(item, "", truths[int(item.trial.case_id)], {})
            for item in sample.items
        ]
        current_sample = Sample(population, 1, seed=seed) if sampling_verdicts else sample
        probabilities = compute_inclusion_probabilities(current_sample, labels)[population.id]
        passed_by_item = {label.item: label.passed for label in labels}
        strata = build_strata(population, passed_by_item, probabilities)
        rate, low, high = adjust_for_unjudged(
            estimate_corrected_rate(strata),
            sum(stratum.share for stratum in strata),
            population.unscored_counts.unjudged_fraction,
        )
        variance = sum(s.share**2 * s.rate * (1 - s.rate) / (s.labelled or 1) for s in strata)
        is_covered = low - 1e-9 <= true_rate <= high + 1e-9
        is_covered_by_normal = abs(rate - true_rate) <= Z_95 * sqrt(variance)
        results.append((is_covered, is_covered_by_normal, high - low, rate - true_rate))
    coverage, normal_coverage, width, bias = map(fmean, zip(*results, strict=True))
    print(
        f"| {name} | {true_rate:.2f} | {coverage:.1%} | {normal_coverage:.1%} "
        f"| {width:.3f} | {bias:+.3f} |"
    )
    return coverage


def iter_scenarios():
    """Yield (name, truths, verdicts, sampling verdicts or None) for each table row."""
    if NQ301_PATH.exists():
        rows = [json.loads(line) for line in NQ301_PATH.read_bytes().splitlines()]
        rows = [row for row in rows if None not in (row["human"], row["gpt4"])]
        yield "nq301, GPT-4", [row["human"] for row in rows], [row["gpt4"] for row in rows], None
    else:
        print("nq301 is absent; set EVALKIT_PUBLIC_DATA to its parent directory.", file=sys.stderr)

    for true_rate in (0.7, 0.9, 0.97):
        truths = [index < round(true_rate * OUTPUT_COUNT) for index in range(OUTPUT_COUNT)]
        for tpr, tnr in JUDGE_ACCURACIES:
            yield f"TPR {tpr}, TNR {tnr}", truths, simulate_verdicts(truths, tpr, tnr), None
        previous_verdicts = simulate_verdicts(truths, 0.75, 0.6, seed=1)
        verdicts = simulate_verdicts(truths, 0.9, 0.8)
        yield "rubric changed since the draw", truths, verdicts, previous_verdicts

    truths = [index < 0.7 * OUTPUT_COUNT for index in range(OUTPUT_COUNT)]
    for name, good_error_rate, bad_error_rate in ERROR_SCENARIOS:
        probabilities = [good_error_rate if passed else bad_error_rate for passed in truths]
        yield name, truths, inject_errors(simulate_verdicts(truths, 0.9, 0.8), probabilities), None


def main(draw_count: int = 5000) -> int:
    print("| judge | true rate | covered | normal interval | mean width | bias |")
    print("|---|---|---|---|---|---|")
    coverages = [
        measure_coverage(name, truths, verdicts, draw_count, sampling_verdicts)
        for name, truths, verdicts, sampling_verdicts in iter_scenarios()
    ]
    return 1 if min(coverages) < MIN_COVERAGE else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
