"""A ticket-routing suite whose task routes a topic only if the prompt has a rule for it."""

import re

import evalkit as ek

TEAM_BY_TOPIC = {"refund": "billing", "invoice": "billing", "password": "login", "crash": "bug"}
ROUTING_PROMPT = "Route each ticket to its team.\nSend refund to billing.\nSend crash to bug.\n"


def build_ticket_cases(cases_per_topic=20, **columns):
    """Build cases with unique ticket numbers. The first 3 of every 10 are in the holdout split."""
    return [
        {
            "id": f"{topic}-{n}",
            "input": f"Ticket {1000 * topic_number + n} is about my {topic}",
            "expected": team,
            "category": topic,
            "split": "holdout" if n % 10 < 3 else "dev",
            **columns,
        }
        for topic_number, (topic, team) in enumerate(TEAM_BY_TOPIC.items(), 1)
        for n in range(cases_per_topic)
    ]


def route_ticket(input, prompt):
    rules = dict(re.findall(r"Send (\w+) to (\w+)\.", prompt))
    return rules.get(input.split()[-1], "other")


def add_routing_rules(prompt, failures):
    """Return `prompt` with one rule added per failing category. Used as a `writer`."""
    rules = {f"Send {failure['category']} to {failure['expected']}.\n" for failure in failures}
    return prompt + "".join(sorted(rules))


def build_routing_suite(
    cases=None, task=route_ticket, prompt=ROUTING_PROMPT, scorers=None, **options
):
    return ek.Suite(
        cases or build_ticket_cases(),
        ek.Function(task, prompt=prompt),
        scorers or [ek.exact()],
        **options,
    )
