"""Measure the holdout gain of `improve` in 3,000 calls, and of GEPA's defaults in 6,000.

Usage: python benchmarks/improve_banking77.py [SEED_COUNT]

The cases are the first 20 intents of banking77, in alphabetical order, with 30% held out. The task
is the example's embedding router, the prompt lists the intents' names, and the writer is the
example's function. Exits 1 if the mean gain of `improve` is lower than GEPA's.
"""

import os
import random
import runpy
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import gepa

import evalkit as ek

REPOSITORY = Path(__file__).resolve().parents[1]
DATA_DIRECTORY = Path(os.environ.get("EVALKIT_PUBLIC_DATA", REPOSITORY.parent / "shared" / "data"))
EXAMPLE_DIRECTORY = REPOSITORY / "datasets" / "support-triage"
INTENT_COUNT = 20
HOLDOUT_FRACTION = 0.3
route = runpy.run_path(str(EXAMPLE_DIRECTORY / "router.py"))["route"]
add_missed_tickets = runpy.run_path(str(EXAMPLE_DIRECTORY / "writer.py"))["add_missed_tickets"]


def build_cases_and_prompt(seed):
    rows = ek.load_cases(DATA_DIRECTORY / "banking77" / "test.csv")
    intents = sorted(set(rows.category), key=str.casefold)[:INTENT_COUNT]
    rng = random.Random(seed)
    cases = []
    for intent in intents:
        texts = list(rows.text[rows.category == intent])
        rng.shuffle(texts)
        for index, text in enumerate(texts):
            split = "holdout" if index < HOLDOUT_FRACTION * len(texts) else "dev"
            cases.append({"input": text, "expected_category": intent, "split": split})
    rng.shuffle(cases)
    return cases, "".join(f"- {intent}: {intent.replace('_', ' ')}.\n" for intent in intents)


def is_routed_correctly(case, prompt):
    return route(case["input"], prompt)["category"] == case["expected_category"]


class MinimalGepaAdapter:
    """The methods that GEPA requires of an adapter, implemented without evalkit."""

    def evaluate(self, batch, candidate, capture_traces=False):
        scores = [float(is_routed_correctly(case, candidate["prompt"])) for case in batch]
        return gepa.EvaluationBatch(scores, scores, list(zip(batch, scores, strict=True)))

    def make_reflective_dataset(self, candidate, results, components):
        return {"prompt": [case for case, score in results.trajectories if not score]}

    def propose_new_texts(self, candidate, failures, components):
        return {"prompt": add_missed_tickets(candidate["prompt"], failures["prompt"])}


def optimize_with_gepa(prompt, train_cases, validation_cases, seed):
    """Return the best prompt that GEPA finds with its default settings."""
    result = gepa.optimize(
        {"prompt": prompt},
        train_cases,
        validation_cases,
        adapter=MinimalGepaAdapter(),
        max_metric_calls=6000,
        logger=SimpleNamespace(log=lambda message: None),
        seed=seed,
    )
    return result.best_candidate["prompt"]


def compare_optimizers(seed):
    """Return each optimizer's holdout gain in percentage points, and the result of `improve`."""
    cases, prompt = build_cases_and_prompt(seed)
    dev_cases = [case for case in cases if case["split"] == "dev"]
    holdout_cases = [case for case in cases if case["split"] == "holdout"]
    task = ek.Function(route, prompt=prompt)
    suite = ek.Suite(cases, task, [ek.fields(["category"])], name=f"banking77-{seed}")
    result = suite.improve(writer=add_missed_tickets, max_calls=3000, seed=seed, progress=False)
    midpoint = len(dev_cases) // 2
    best_prompts = [
        result.prompt,
        optimize_with_gepa(prompt, dev_cases, None, seed),
        optimize_with_gepa(prompt, dev_cases[:midpoint], dev_cases[midpoint:], seed),
    ]
    initial_rate, *final_rates = (
        fmean(is_routed_correctly(case, text) for case in holdout_cases)
        for text in [prompt, *best_prompts]
    )
    return [100 * (rate - initial_rate) for rate in final_rates], result


def main(seed_count=5):
    if not (DATA_DIRECTORY / "banking77").is_dir():
        sys.exit("banking77 is absent; set EVALKIT_PUBLIC_DATA to its parent directory.")
    print("| seed | improve | GEPA | GEPA, half to validate | calls | edits | verdict |")
    print("|---|---|---|---|---|---|---|")
    gains_by_seed = []
    for seed in range(seed_count):
        gains, result = compare_optimizers(seed)
        gains_by_seed.append(gains)
        cells = [seed, *(f"{gain:+.1f}" for gain in gains), result.calls, len(result.edits)]
        print("|", " | ".join(map(str, cells)), f"| {result.verdict} |", flush=True)
    mean_gains = [fmean(column) for column in zip(*gains_by_seed, strict=True)]
    print("| mean |", " | ".join(f"{gain:+.1f}" for gain in mean_gains), "| | | |")
    improve_gain, *gepa_gains = mean_gains
    return 1 if improve_gain < max(gepa_gains) else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store_directory:
        os.environ["EVALKIT_HOME"] = store_directory
        sys.exit(main(*map(int, sys.argv[1:])))
