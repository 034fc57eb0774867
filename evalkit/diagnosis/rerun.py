"""The interface through which blame and mutation testing run cases with a modified prompt."""

from collections.abc import Callable, Mapping, Sequence

from evalkit.records.run import Trial
from evalkit.tasks.instructions import AS_SENT_SUFFIX, INSTRUCTIONS_KEY, MODELS_KEY

# Runs one new trial per case id. The mapping has replacements for the task's texts, by name.
RerunWithTexts = Callable[[Sequence[str], Mapping[str, str]], list[Trial]]


def add_sent_texts(texts: Mapping[str, str], sent_texts: Mapping[str, str]) -> dict[str, str]:
    """Return `texts`, plus the version in `sent_texts` of each app text that it replaces.

    An app's task does not know what the app sends, so it needs both versions to rewrite a request.
    """
    names = texts.keys() & {INSTRUCTIONS_KEY, MODELS_KEY}
    return {**texts, **{name + AS_SENT_SUFFIX: sent_texts[name] for name in names}}
