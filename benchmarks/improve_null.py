"""Measure how often `improve` reports a gain on a noisy task where no edit has any effect.

Usage: python benchmarks/improve_null.py [SEARCH_COUNT]

Each of 200 cases passes with its own probability, regardless of the prompt, and the writer appends
a random sentence. "GEPA alone" is how often GEPA's own scores show a better prompt after the same
number of calls. Exits 1 if `improve` reports a gain in more than 5% of the searches.
"""

import os
import random
import sys
import tempfile
from collections import Counter
from statistics import fmean
from types import SimpleNamespace

import gepa

import evalkit as ek

CASE_COUNT = 200
MAX_CALLS = 3000
MAX_FALSE_POSITIVE_RATE = 0.05
INITIAL_PROMPT = "Answer the question.\n"


class NullSimulation:
    """Cases, a task and a writer for which the prompt has no effect. It is also a GEPA adapter."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        # Case ids, and so the holdout split, are hashes of these keys and values.
        self.cases = [
            {
                "input": f"Question {n}",
                "category": f"c{n % 4}",
                "chance": self.rng.betavariate(3, 1),
            }
            for n in range(CASE_COUNT)
        ]

    def sample_answer(self, pass_probability):
        return "right" if self.rng.random() < pass_probability else "wrong"

    def edit_prompt(self, prompt, failures):
        return f"{prompt}Mind rule {self.rng.getrandbits(32)}.\n"

    def evaluate(self, batch, candidate, capture_traces=False):
        scores = [float(self.sample_answer(case["chance"]) == "right") for case in batch]
        return gepa.EvaluationBatch(scores, scores, scores)

    def make_reflective_dataset(self, candidate, results, components):
        return {"prompt": []}

    def propose_new_texts(self, candidate, failures, components):
        return {"prompt": self.edit_prompt(candidate["prompt"], failures)}


def run_improve(seed):
    """Return the verdict of one search, and whether it tested a prompt on the holdout.

    Each search has its own suite, so that it is the first to use that suite's holdout.
    """
    simulation = NullSimulation(seed)

    async def task(chance, prompt):
        return simulation.sample_answer(chance)

    cases = [case | {"expected": "right"} for case in simulation.cases]
    suite = ek.Suite(
        cases, ek.Function(task, prompt=INITIAL_PROMPT), ek.exact(), name=f"null-{seed}"
    )
    result = suite.improve(
        writer=simulation.edit_prompt, max_calls=MAX_CALLS, seed=seed, progress=False
    )
    return result.verdict, result.comparison is not None


def measure_gepa_gain(seed):
    """Return the gain of GEPA's best prompt over the initial one, by GEPA's own scores."""
    simulation = NullSimulation(seed)
    result = gepa.optimize(
        {"prompt": INITIAL_PROMPT},
        simulation.cases,
        adapter=simulation,
        max_metric_calls=MAX_CALLS,
        logger=SimpleNamespace(log=lambda message: None),
        seed=seed,
    )
    return max(result.val_aggregate_scores) - result.val_aggregate_scores[0]


def main(search_count=200):
    verdicts, used_holdout = zip(*map(run_improve, range(search_count)), strict=True)
    gains = [gain for gain in map(measure_gepa_gain, range(search_count)) if gain > 0]
    print(f"improve: tested on the holdout in {sum(used_holdout)} of {search_count} searches.")
    print(f"  Its verdicts: {dict(Counter(verdicts))}")
    print(f"GEPA alone: a better prompt in {len(gains)}, by {100 * fmean(gains):.1f} points.")
    return 1 if verdicts.count("improved") > MAX_FALSE_POSITIVE_RATE * search_count else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store_directory:
        os.environ["EVALKIT_HOME"] = store_directory
        sys.exit(main(*map(int, sys.argv[1:])))
