"""Route a ticket to the category whose description in the prompt is nearest in meaning."""

import re

import evalkit as ek

CATEGORY_LINE = re.compile(r"^- ([\w-]+): (.+)$", re.MULTILINE)


def route(input: str, prompt: str) -> dict[str, str]:
    descriptions = dict(CATEGORY_LINE.findall(prompt))
    if not descriptions:
        raise ValueError("The prompt needs a line for each category: '- name: Its description.'")
    vectors = ek.embed([input, *descriptions.values()])
    similarities = vectors[1:] @ vectors[0]
    return {"category": list(descriptions)[similarities.argmax()]}
