"""Run one eval in one tool, as its documentation recommends, and print the number of passes.

Usage: python benchmarks/peers/run_workload.py TOOL CASE_COUNT CONCURRENCY [cached|trivial]

A CONCURRENCY of 0 selects the tool's default.
"""

import asyncio
import sys

MODEL = "claude-haiku-5-5"
MAX_TOKENS = 1024
SYSTEM_PROMPT = "Sort the ticket into billing, login, bug or other. Answer with that one word."
LABELS = ("billing", "login", "bug", "other")

tool, case_count, concurrency, *flags = sys.argv[1:]
concurrency = int(concurrency) or None
rows = [
    (f"Ticket {n}: {'something went wrong again, ' * (1 + n % 12)}{LABELS[n % 4]}", LABELS[n % 4])
    for n in range(int(case_count))
]


async def get_last_word(input):
    return input.rpartition(" ")[2]


def build_request(text):
    messages = [{"role": "user", "content": text}]
    return {"model": MODEL, "max_tokens": MAX_TOKENS, "system": SYSTEM_PROMPT, "messages": messages}


def run_evalkit():
    import evalkit as ek

    cases = [{"input": text, "expected": label} for text, label in rows]
    task = (
        get_last_word
        if "trivial" in flags
        else ek.Prompt(MODEL, SYSTEM_PROMPT, max_tokens=MAX_TOKENS)
    )
    return ek.Suite(cases, task, [ek.exact()]).run(concurrency=concurrency).totals["passed"]


def run_pydantic_evals():
    from pydantic_evals import Case, Dataset
    from pydantic_evals.evaluators import EqualsExpected

    task = get_last_word
    if "trivial" not in flags:
        import anthropic

        client = anthropic.AsyncAnthropic()

        async def task(text):
            return (await client.messages.create(**build_request(text))).content[0].text

    cases = [Case(inputs=text, expected_output=label) for text, label in rows]
    dataset = Dataset(name="triage", cases=cases, evaluators=[EqualsExpected()])
    report = dataset.evaluate_sync(task, max_concurrency=concurrency, progress=False)
    return sum(case.assertions["EqualsExpected"].value for case in report.cases)


def run_inspect_ai():
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import match
    from inspect_ai.solver import generate, system_message

    samples = [Sample(input=text, target=label) for text, label in rows]
    solver = [system_message(SYSTEM_PROMPT), generate(cache="cached" in flags)]
    [log] = eval(
        Task(dataset=samples, solver=solver, scorer=match()),
        model=f"anthropic/{MODEL}",
        model_args={"streaming": False},
        max_tokens=MAX_TOKENS,
        max_connections=concurrency,
        fail_on_error=False,
        display="none",
    )
    score = log.results.scores[0]
    return round(score.metrics["accuracy"].value * score.scored_samples)


def run_bare_sdk():
    """Make the SDK's fastest call, with no scorer, cache or store, as a lower bound."""
    import anthropic

    async def main():
        pending_rows = iter(rows)
        passed = []
        async with anthropic.AsyncAnthropic(http_client=anthropic.DefaultAioHttpClient()) as client:

            async def run_worker():
                for text, label in pending_rows:
                    reply = await client.post(
                        "/v1/messages", body=build_request(text), cast_to=object
                    )
                    passed.append(reply["content"][0]["text"] == label)

            await asyncio.gather(*(run_worker() for _ in range(concurrency)))
        return sum(passed)

    return asyncio.run(main())


RUNNERS = {
    "evalkit": run_evalkit,
    "pydantic_evals": run_pydantic_evals,
    "inspect_ai": run_inspect_ai,
    "bare_sdk": run_bare_sdk,
}
print(RUNNERS[tool]())
