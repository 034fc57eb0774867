"""Generation of mutants: copies of a prompt with one part dropped, swapped or truncated."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Literal

from evalkit._utils.text import truncate_line
from evalkit.diagnosis.prompt_diff import rebuild_paragraph, split_paragraphs, split_sentences

# Matches a definition such as "- billing: Charges and refunds.", whose prefix is "- billing: ".
_DEFINITION_PATTERN = re.compile(
    r"(?P<prefix>\W*(?:\d+\W+)?(?P<name>\w[\w /&-]{0,40}?)[*`\"']*(?::\**| [-–—]) +)(?P<body>\S.*)",
    re.DOTALL,
)


@dataclass
class Mutant:
    """A mutated prompt, and the gate's result for it.

    Attributes:
        kind: The type of mutation.
        lines: The numbers of the original prompt's lines that it changes.
        description: A sentence that describes the mutation.
        prompt: The mutated prompt.
        result: "caught" if the gate rejected it, "missed" if not, and "errored" if undecided.
        reason: Why it was caught or is undecided.
    """

    kind: Literal["drop", "swap", "truncate"]
    lines: list[int]
    description: str
    prompt: str
    result: Literal["caught", "missed", "errored", "not tried"] = "not tried"
    reason: str = ""


def generate_mutants(prompt: str, categories: set[str]) -> list[Mutant]:
    """Generate the distinct mutants of `prompt`. Drops, the smallest mutations, come last.

    Args:
        prompt: The original prompt.
        categories: The case-folded names of the cases' categories.
    """
    paragraphs = split_paragraphs(prompt)
    mutants_by_prompt: dict[str, Mutant] = {}
    generators = (
        _iter_drops(paragraphs),
        _iter_swaps(paragraphs, categories),
        _iter_truncations(prompt),
    )
    for mutant in chain(*generators):
        if mutant.prompt != prompt:
            mutants_by_prompt.setdefault(mutant.prompt, mutant)
    return sorted(mutants_by_prompt.values(), key=lambda mutant: mutant.kind == "drop")


def _iter_drops(paragraphs: list[str]) -> Iterator[Mutant]:
    """Yield a mutant without each paragraph, and one without each of its sentences."""
    for index, paragraph in enumerate(paragraphs):
        if not re.search(r"\w", paragraph):
            continue
        match = _DEFINITION_PATTERN.fullmatch(paragraph)
        prefix, body = match.group("prefix", "body") if match else ("", paragraph)
        sentences = split_sentences(body)
        # The entire paragraph is dropped too, because its sentences may be redundant.
        replacements: dict[str, list[str]] = {paragraph: []}
        for dropped in sentences if len(sentences) > 1 else []:
            remaining = [sentence for sentence in sentences if sentence != dropped]
            replacements[dropped] = rebuild_paragraph(paragraph, [prefix.strip(), *remaining])
        for dropped, replacement in replacements.items():
            unit = "line" if dropped == paragraph else "sentence"
            description = f'Drop the {unit} "{truncate_line(dropped, 60)}"'
            prompt = "\n".join(paragraphs[:index] + replacement + paragraphs[index + 1 :])
            yield Mutant("drop", _get_line_numbers(paragraphs, index), description, prompt)


def _iter_swaps(paragraphs: list[str], categories: set[str]) -> Iterator[Mutant]:
    """Yield a mutant for each two adjacent definitions, with their bodies swapped.

    If at least two definitions are of `categories`, the others are ignored.
    """
    matches = map(_DEFINITION_PATTERN.fullmatch, paragraphs)
    definitions = [(index, match) for index, match in enumerate(matches) if match]
    category_definitions = [
        pair for pair in definitions if pair[1]["name"].casefold() in categories
    ]
    if len(category_definitions) > 1:
        definitions = category_definitions
    for (first_index, first), (second_index, second) in pairwise(definitions):
        swapped = list(paragraphs)
        swapped[first_index] = first["prefix"] + second["body"]
        swapped[second_index] = second["prefix"] + first["body"]
        lines = _get_line_numbers(paragraphs, first_index)
        lines += _get_line_numbers(paragraphs, second_index)
        description = f"Swap the descriptions of {first['name']} and {second['name']}"
        yield Mutant("swap", lines, description, "\n".join(swapped))


def _iter_truncations(prompt: str) -> Iterator[Mutant]:
    """Yield mutants that keep only the first 50% and the first 75% of the words."""
    word_ends = [word.end() for word in re.finditer(r"\S+", prompt)]
    for fraction in (0.5, 0.75):
        if word_count := int(len(word_ends) * fraction):
            end = word_ends[word_count - 1]
            lines = list(range(prompt.count("\n", 0, end + 1) + 1, prompt.count("\n") + 2))
            description = f"Keep the first {fraction:.0%} of the words"
            yield Mutant("truncate", lines, description, prompt[:end])


def _get_line_numbers(paragraphs: list[str], index: int) -> list[int]:
    """Return the numbers of the lines that the paragraph at `index` spans."""
    start = 1 + sum(paragraph.count("\n") + 1 for paragraph in paragraphs[:index])
    return list(range(start, start + paragraphs[index].count("\n") + 1))
