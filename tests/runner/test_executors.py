import asyncio
import json
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import evalkit as ek

CASES = [{"id": f"c{n}", "input": f"q{n}", "expected": f"Q{n}"} for n in range(30)]
LOOPBACK_CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "protocol": "tcp",
    "dashboard_address": "127.0.0.1:0",
    "local_directory": "dask",
}


def test_thread_pool_runs_the_task_and_records_its_prompt_costs(provider):
    prompt = ek.Prompt("claude-haiku-5-5")

    def call_prompt(input):
        assert threading.current_thread().name.startswith("mine")
        return prompt(input).upper()

    with ThreadPoolExecutor(2, "mine") as pool:
        run = ek.Suite(CASES[:3], call_prompt, [ek.exact()]).run(executor=pool)
    assert run.pass_rate == 1
    assert (run.trials.cost_usd > 0).all()


def test_process_pool_runs_the_task():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert ek.Suite(CASES, str.upper, [ek.exact()]).run(executor=pool).pass_rate == 1


PIPELINE_SOURCE = """
import os, pathlib

def to_uppercase(input, marker):
    if input == "q7" and not os.path.exists(marker):
        pathlib.Path(marker).write_text(str(os.getpid()))
        os._exit(1)
    return input.upper()
"""


def test_a_dask_cluster_that_loses_a_worker_loses_no_trial(evalkit, tmp_path):
    distributed = pytest.importorskip("distributed")
    Path("app").mkdir()
    Path("app/pipeline.py").write_text(PIPELINE_SOURCE)
    cases = [case | {"marker": str(tmp_path / "died")} for case in CASES]
    suite_config = {
        "cases": cases,
        "task": {"function": "pipeline:to_uppercase"},
        "scorers": ["exact"],
    }
    Path("app/suite.yaml").write_text(json.dumps(suite_config))
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, **LOOPBACK_CLUSTER_OPTIONS
    ) as cluster:
        result = evalkit("run", "app", "--dask", cluster.scheduler_address, "--json")
    assert json.loads(result.stdout)["passed"] == 30
    assert Path("died").exists()


def test_a_result_that_arrives_as_its_dask_worker_dies_is_not_lost():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2, processes=False, **LOOPBACK_CLUSTER_OPTIONS
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        scheduler = cluster.scheduler

        async def gather_then_remove_worker(keys):
            scheduler.handlers["gather"] = scheduler.gather
            results = await scheduler.gather(keys)
            [worker] = scheduler.tasks[keys[0]].who_has
            await scheduler.remove_worker(worker.address, stimulus_id="death")
            while client.futures[keys[0]].status == "finished":
                await asyncio.sleep(0)
            return results

        scheduler.handlers["gather"] = gather_then_remove_worker
        suite = ek.Suite(CASES[:1], to_uppercase_slowly, [ek.exact()])
        run = suite.run(executor=client.get_executor(pure=False))
    assert run.trials.error.dropna().tolist() == []
    assert run.pass_rate == 1


def to_uppercase_slowly(input):
    # The delay ensures that the first result arrives before Dask has recomputed it.
    time.sleep(0.3)
    return input.upper()
