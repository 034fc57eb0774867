"""Extraction of an app's prompt from its model requests, and rewriting of it in those requests.

An app builds its own requests, so its prompt is not declared. `InstructionExtractor`
recovers it as the sentences that every case sends. `RequestRewriter` replaces those sentences in
outgoing requests, so that blame and mutation testing can try another version of the prompt.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from evalkit._utils.redaction import redact_text
from evalkit.cases import Case
from evalkit.pipeline.request import ModelRequest
from evalkit.providers.request_bodies import iter_instruction_slots, iter_system_slots, list_tools

# The names of the two texts that are extracted from an app's requests.
INSTRUCTIONS_KEY = "instructions"
MODELS_KEY = "models"
AS_SENT_SUFFIX = " as sent"  # appended to either name for the version that the app itself sends

PLACEHOLDER_PATTERN = re.compile("⟨.*?⟩")  # such as ⟨input⟩, in place of a case's value
_NOT_ABBREVIATION_OR_LIST_NUMBER = r"(?<!e\.g\.)(?<!i\.e\.)(?<!^\d\.)(?<!^\d\d\.)"
SENTENCE_END_PATTERN = re.compile(
    rf"(?<=[.!?]){_NOT_ABBREVIATION_OR_LIST_NUMBER}\s+|(?<=[。！？])\s*"
)
# Splitting a line on this gives sentences at even indexes, and whitespace at odd indexes.
_SEPARATOR_PATTERN = rf"(^\s+|{SENTENCE_END_PATTERN.pattern}|\s+$)"

_MIN_CASES_PER_CALL_SITE = 3  # fewer cases may share data by chance
_MIN_PLACEHOLDER_VALUE_LENGTH = 4


class CasePlaceholders:
    """Converts between the values of a case's `columns` and placeholders such as ⟨input⟩.

    Attributes:
        values: The text of each value, by placeholder, longest first.
    """

    def __init__(self, case: Case, columns: Iterable[str]) -> None:
        pairs = (pair for column in columns for pair in _iter_leaves(column, case.get(column)))
        self.values = dict(sorted(pairs, key=lambda pair: -len(pair[1])))

    def mask_values(self, text: str) -> str:
        """Replace each of the case's values, except very short ones, with its placeholder."""
        for placeholder, value in self.values.items():
            if len(value) >= _MIN_PLACEHOLDER_VALUE_LENGTH:
                text = text.replace(value, placeholder)
        return text

    def restore_values(self, text: str) -> str:
        """Replace each placeholder with the case's value."""
        for placeholder, value in reversed(self.values.items()):
            text = text.replace(placeholder, value)
        return text

    def is_part_of_value(self, sentence: str) -> bool:
        """Return whether `sentence` occurs in a value, which the app may have quoted or split."""
        without_outer_punctuation = re.sub(r"^\W+|\W+$", "", sentence)
        return any(without_outer_punctuation in value for value in self.values.values())


def _iter_leaves(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield the placeholder, such as ⟨cart.0.name⟩, and the text of each scalar in `value`."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _iter_leaves(f"{path}.{key}", item)
    elif value is not None:
        yield f"⟨{path}⟩", str(value).strip()


class SentRequest(NamedTuple):
    """A summary of one model request that an app sent.

    Attributes:
        shape: The API, the tools' names and the options that are set, without their values.
        identifying_text: The system prompt, or else the first user message.
        depth: Number of replies that the app had received in the trial before it.
        model: Name of the requested model.
        texts: The system prompts, user messages and tool descriptions.
        was_rewritten: Whether evalkit modified the request.
    """

    shape: str
    identifying_text: str
    depth: int
    model: str
    texts: list[str]
    was_rewritten: bool

    @classmethod
    def from_request(cls, request: ModelRequest) -> "SentRequest":
        """Summarize a request that is about to be sent."""
        body = request.body
        texts = [container[key] for container, key in iter_instruction_slots(body)]
        system_texts = [container[key] for container, key in iter_system_slots(body)]
        tool_names = sorted(str(tool.get("name")) for tool in list_tools(body))
        return cls(
            shape=repr([request.provider.path, tool_names, sorted(body)]),
            identifying_text="\n".join(system_texts or texts[:1]),
            depth=len(request.scope.calls.replies),
            model=request.model.name,
            texts=texts,
            was_rewritten=request.was_rewritten,
        )


@dataclass
class _CallSiteRecord:
    """The data collected about one call site.

    Attributes:
        placeholders: The placeholders of the first trial that reached the call site.
        texts: That trial's texts, with its case's values masked.
        sentences: The sentences of `texts`, both masked and unmasked.
        case_hashes: A hash of the values of each case that reached the call site.
        models: The models that were requested from it.
        depth: The lowest `depth` among its requests.
    """

    placeholders: CasePlaceholders
    texts: list[str]
    sentences: set[str]
    depth: int
    case_hashes: set[int] = field(default_factory=set)
    models: set[str] = field(default_factory=set)


class InstructionExtractor:
    """Finds an app's instructions in the requests of a run.

    A sentence is an instruction if, at each call site that sends it, every case sends it. Requests
    are from one call site if they have the same shape, and their system prompts share a sentence.

    Attributes:
        has_no_rewrites: Whether none of the requests was modified by a RequestRewriter.
    """

    def __init__(self) -> None:
        self.has_no_rewrites = True
        self._call_sites: dict[tuple[str, str], int] = {}  # by shape and sentence
        self._records: dict[int, _CallSiteRecord] = {}
        # Sentences that only some cases send. Hashed to save memory, as they are the cases' data.
        self._varying_hashes: set[int] = set()
        # Sentences that, for at least one case, are not a part of that case's data.
        self._non_data_sentences: set[str] = set()

    def add_requests(self, placeholders: CasePlaceholders, requests: list[SentRequest]) -> None:
        """Record all the requests of one trial, whose case has `placeholders`."""
        requests_by_call_site = defaultdict(list)
        for request in requests:
            requests_by_call_site[self._find_call_site(request, placeholders)].append(request)
            if request.was_rewritten:
                self.has_no_rewrites = False
        for call_site, site_requests in requests_by_call_site.items():
            self._update_record(call_site, placeholders, site_requests)

    def _find_call_site(self, request: SentRequest, placeholders: CasePlaceholders) -> int:
        """Return the number of the request's call site, which is new if no other one matches."""
        sentences = _split_sentences(placeholders.mask_values(request.identifying_text)) or [""]
        keys = [(request.shape, sentence) for sentence in sentences]
        for key in keys:
            if key in self._call_sites:
                return self._call_sites[key]
        call_site = len(self._call_sites)
        self._call_sites |= dict.fromkeys(keys, call_site)
        return call_site

    def _update_record(
        self, call_site: int, placeholders: CasePlaceholders, requests: list[SentRequest]
    ) -> None:
        """Compare one trial's requests from `call_site` with the first trial's."""
        unique_texts = dict.fromkeys(text for request in requests for text in request.texts)
        texts = list(map(placeholders.mask_values, unique_texts))
        masked = {sentence for text in texts for sentence in _split_sentences(text)}
        # A case's value may happen to be a word of an instruction, so both forms are compared.
        unmasked = {placeholders.restore_values(sentence) for sentence in masked if "⟨" in sentence}
        sentences = masked | unmasked
        if call_site not in self._records:
            self._records[call_site] = _CallSiteRecord(
                placeholders, texts, sentences, requests[0].depth
            )
        record = self._records[call_site]
        record.case_hashes.add(hash(tuple(placeholders.values.values())))
        record.depth = min(record.depth, requests[0].depth)
        record.models.update(request.model for request in requests)
        self._varying_hashes.update(map(hash, record.sentences ^ sentences))
        for sentence in (masked & record.sentences) - self._non_data_sentences:
            if not placeholders.is_part_of_value(sentence):
                self._non_data_sentences.add(sentence)

    def extract_texts(self, prompt: str | None) -> dict[str, str]:
        """Return the app's instructions and the models of each call site, redacted.

        Args:
            prompt: The prompt that evalkit passed to the app. Its sentences are omitted.

        Returns:
            The two texts, by name. Empty if no call site was reached by enough different cases.
        """
        records = [
            record
            for record in self._records.values()
            if len(record.case_hashes) >= _MIN_CASES_PER_CALL_SITE
        ]
        records.sort(key=self._get_sort_key)
        excluded_sentences = set(_split_sentences(prompt or ""))
        blocks = [
            self._select_instructions(text, record.placeholders, excluded_sentences)
            for record in records
            for text in record.texts
        ]
        if not blocks:
            return {}
        model_lines = [
            f"Call {number}: {', '.join(sorted(record.models))}"
            for number, record in enumerate(records, 1)
        ]
        return {
            INSTRUCTIONS_KEY: redact_text("\n\n".join(filter(None, blocks))),
            MODELS_KEY: redact_text("\n".join(model_lines)),
        }

    def _get_sort_key(self, record: _CallSiteRecord) -> tuple[int, list[str]]:
        """Return a call site's position, which does not depend on the order of the trials."""
        return record.depth, sorted(filter(self._is_instruction, record.sentences))

    def _select_instructions(
        self, text: str, placeholders: CasePlaceholders, excluded_sentences: set[str]
    ) -> str:
        """Reduce a masked text to its instructions, and add them to `excluded_sentences`."""
        lines = []
        for line in text.split("\n"):
            instructions = []
            for masked_sentence in _split_sentences(line):
                for sentence in (masked_sentence, placeholders.restore_values(masked_sentence)):
                    if sentence not in excluded_sentences and self._is_instruction(sentence):
                        excluded_sentences.add(sentence)
                        instructions.append(sentence)
            if instructions:
                lines.append(" ".join(instructions))
        return "\n".join(lines)

    def _is_instruction(self, sentence: str) -> bool:
        """Return whether every case sent `sentence`, and it is more than case data."""
        return (
            sentence in self._non_data_sentences
            and hash(sentence) not in self._varying_hashes
            and bool(PLACEHOLDER_PATTERN.sub("", sentence).strip())
        )


class RequestRewriter:
    """Modifies an app's requests to use another version of its instructions and models.

    Args:
        texts: The target "instructions" and "models", and the versions that the app sends, as
            "instructions as sent" and "models as sent". Without a target, nothing is replaced.

    Attributes:
        sentence_replacements: The replacement of each changed sentence. "" deletes it.
    """

    def __init__(self, texts: Mapping[str, str]) -> None:
        def get_versions(name: str) -> tuple[str, str]:
            if name not in texts:
                return "", ""
            return texts.get(name + AS_SENT_SUFFIX, ""), texts[name]

        self.sentence_replacements = _build_sentence_replacements(*get_versions(INSTRUCTIONS_KEY))
        self._model_replacements = _build_model_replacements(*get_versions(MODELS_KEY))

    def apply(self, request: ModelRequest, placeholders: CasePlaceholders) -> None:
        """Rewrite the model and the texts of one request, in place."""
        name = self._model_replacements.get(request.model.name)
        if name and "model" in request.body:  # a cloud has it in the URL
            request.model = replace(request.model, label=f"{request.provider.prefix}:{name}")
            request.body["model"] = name
            request.was_rewritten = True
        for container, key in iter_instruction_slots(request.body):
            masked_lines = placeholders.mask_values(container[key]).split("\n")
            lines = (self._rewrite_line(line, placeholders) for line in masked_lines)
            masked_text = "\n".join(line for line in lines if line is not None)
            text = placeholders.restore_values(masked_text)
            if text != container[key]:
                container[key] = text.strip() or "."  # APIs reject an empty text
                request.was_rewritten = True

    def _rewrite_line(self, line: str, placeholders: CasePlaceholders) -> str | None:
        """Replace the sentences of a masked line. Return None if that deletes all of them."""
        replacements = self.sentence_replacements
        parts = re.split(_SEPARATOR_PATTERN, line)
        for index in range(0, len(parts), 2):
            for sentence in (parts[index], placeholders.restore_values(parts[index])):
                if sentence in replacements:
                    parts[index] = replacements[sentence]
                    break
        rewritten_line = "".join(parts)
        return None if line.strip() and not rewritten_line.strip() else rewritten_line


def _build_model_replacements(old_text: str, new_text: str) -> dict[str, str]:
    """Map each model that a call site no longer uses to its replacement.

    Both texts have one line per call site, such as "Call 1: model-a, model-b".
    """
    old_calls = dict(re.findall("(.*): (.*)", old_text))
    new_calls = dict(re.findall("(.*): (.*)", new_text))
    replacements: dict[str, str] = {}
    for label in old_calls.keys() & new_calls.keys():
        old_models = set(old_calls[label].split(", "))
        new_models = set(new_calls[label].split(", "))
        replacement = min((new_models - old_models) or new_models)
        replacements |= dict.fromkeys(old_models - new_models, replacement)
    return replacements


def _build_sentence_replacements(old_text: str, new_text: str) -> dict[str, str]:
    """Map each sentence of `old_text` that must change to its replacement from `new_text`.

    An inserted sentence joins the replacement of a neighbour in its block: the next sentence if
    it starts the block, and otherwise the previous one.
    """
    _, old_sentences = _split_with_separators(old_text)
    separators, new_sentences = _split_with_separators(new_text)
    separated = [
        separator + sentence for separator, sentence in zip(separators, new_sentences, strict=True)
    ]
    replacements: dict[str, str] = {}
    matcher = SequenceMatcher(None, old_sentences, new_sentences, autojunk=False)
    for operation, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        removed = old_sentences[old_start:old_end]
        added = new_sentences[new_start:new_end]
        added_text = "".join(separated[new_start:new_end])
        if operation == "replace" and len(removed) == len(added):
            replacements.update(zip(removed, added, strict=True))
        elif operation in ("replace", "delete"):
            replacements.update(dict.fromkeys(removed, ""))
            replacements[removed[0]] = added_text.strip()
        elif operation == "insert" and old_sentences:
            if added_text.startswith("\n\n") and old_start < len(old_sentences):
                replacements[old_sentences[old_start]] = added_text.strip() + separated[new_end]
            else:
                previous = old_sentences[old_start - 1]
                replacements[previous] = replacements.get(previous, previous) + added_text
    return replacements


def _split_sentences(text: str) -> list[str]:
    """Split text into sentences, without surrounding whitespace. A line break also ends one."""
    return [
        sentence
        for line in text.split("\n")
        for sentence in re.split(_SEPARATOR_PATTERN, line)[::2]
        if sentence
    ]


def _split_with_separators(text: str) -> tuple[list[str], list[str]]:
    """Return the separator before each sentence of `text`, and the sentences.

    A separator is a space within a line, one newline between lines, and two before a block.
    """
    separators = []
    sentences = []
    separator = "\n\n"
    for line in text.split("\n"):
        for sentence in _split_sentences(line):
            separators.append(separator)
            sentences.append(sentence)
            separator = " "
        separator = "\n" if line.strip() else "\n\n"
    return separators, sentences
