"""A rough local grader for the criteria of rubric.yaml, from word lists and embeddings.

It needs no key. It also misses a false claim made in the policy's own words, and distrusts correct
arithmetic: the kinds of mistake that a spot-check is there to find.
"""

import re

import evalkit as ek

PASS_AT = 5
NUMBER = re.compile(r"\d+")
BLAME = re.compile(r"\b(you should have|your fault|obviously|clearly|not our problem)\b", re.I)
COURTESY = re.compile(r"\b(sorry|apolog\w+|thanks?|please|happy|glad|understand|of course)\b", re.I)
NEXT_STEP = re.compile(
    r"\b(go to|open|click|choose|turn on|switch|set|add|remove|check|try|reply|send|under"
    r"|I've|I'll|we'll|no need)\b",
    re.I,
)


def quality(output: str, policy: str) -> ek.Score:
    marks = {
        "factuality": factuality(output, policy),
        "tone": tone(output),
        "actionability": actionability(output),
    }
    total = sum(mark for mark, _ in marks.values())
    reason = "; ".join(f"{name} {mark}: {why}" for name, (mark, why) in marks.items())
    return ek.Score(total, passed=total >= PASS_AT, reason=reason)


def factuality(reply: str, policy: str) -> tuple[int, str]:
    if unsupported := set(NUMBER.findall(reply)) - set(NUMBER.findall(policy)):
        return 0, f"the policy does not mention {', '.join(sorted(unsupported))}"
    reply_vector, policy_vector = ek.embed([reply, policy])
    similarity = reply_vector @ policy_vector
    if similarity < 0.3:
        return 0, "far from the policy"
    return (1, "loosely follows the policy") if similarity < 0.5 else (2, "close to the policy")


def tone(reply: str) -> tuple[int, str]:
    if blame := BLAME.search(reply):
        return 0, f"says {blame[0]!r}"
    return (2, "courteous") if COURTESY.search(reply) else (1, "no word of courtesy")


def actionability(reply: str) -> tuple[int, str]:
    return (2, "gives a next step") if NEXT_STEP.search(reply) else (0, "no next step")
