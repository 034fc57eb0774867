"""Sentence embeddings from a small model that runs locally and needs no API key."""

from __future__ import annotations

import json
import os
import threading
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit._utils.redaction import replace_lone_surrogates
from evalkit._utils.text import truncate_line
from evalkit.errors import EvalkitError, TrialError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
# A pinned commit keeps baselines valid, and lets the hub client use its cache without a request.
DEFAULT_MODEL_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
# The smaller int8 file is not used, because quantization amplifies differences between CPUs.
WEIGHTS_FILE = "onnx/model.onnx"
_MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MAX_WINDOW_TOKENS = 254  # the model is trained for 256, including the start and end tokens

# An English vocabulary has single letters of other scripts, for spelling names, but no words.
_MIN_TOKENS_PER_SCRIPT = 1000
_MAX_UNSUPPORTED_FRACTION = 0.2  # of a text; allows for a name in another script

_load_lock = threading.Lock()
_cpu_semaphore = threading.Semaphore(os.cpu_count() or 1)


def embed(texts: Sequence[str], model: str | None = None) -> NDArray[np.float32]:
    """Compute a sentence embedding for each text, with a model that runs locally.

    An embedding is the normalized mean of the text's token vectors. A long text is processed in
    windows, and every token has equal weight. Texts are processed separately, so an embedding never
    depends on the other texts.

    Args:
        texts: The texts to embed.
        model: A directory, or a Hugging Face repository as `owner/name` or `owner/name@revision`,
            that contains `tokenizer.json` and `onnx/model.onnx`. Default: all-MiniLM-L6-v2, an
            English model. Its first use downloads 90 MB to the Hugging Face cache, and later uses
            need no network.

    Returns:
        An array with one unit-length row per text, so the dot product of two rows is their cosine
        similarity.

    Raises:
        TypeError: If `texts` is a single string.
        EvalkitError: If a file of the model is missing or cannot be downloaded.
    """
    import numpy as np

    if isinstance(texts, str):
        raise TypeError("embed takes a list of texts. For a single one, write embed([text])[0].")
    vectors = np.empty((len(texts), len(_embed_text("", model))), dtype=np.float32)
    for index, text in enumerate(texts):
        with _cpu_semaphore:
            vectors[index] = _embed_text(text, model)
    return vectors


def validate_scripts(texts: Sequence[str], model: str | None = None) -> None:
    """Raise TrialError if a text is in a script that the model's vocabulary does not cover.

    All such texts have nearly the same embedding, so their similarity is meaningless.
    """
    for text in (text for text in texts if not text.isascii()):
        if _get_encoder(model).compute_unsupported_fraction(text) > _MAX_UNSUPPORTED_FRACTION:
            raise TrialError(
                f"The embedding model {model or DEFAULT_MODEL} cannot read "
                f"{truncate_line(text, 40)!r}. Set model=, for example to {_MULTILINGUAL_MODEL}."
            )


@lru_cache(maxsize=4096)
def _embed_text(text: str, model: str | None) -> NDArray[np.float32]:
    return _get_encoder(model).encode(text)


def _get_encoder(model: str | None) -> _Encoder:
    """Return the model's encoder. The lock makes concurrent first calls load it only once."""
    with _load_lock:
        return _load_encoder(model or f"{DEFAULT_MODEL}@{DEFAULT_MODEL_REVISION}")


class _Encoder:
    """The tokenizer and the ONNX session of one embedding model."""

    def __init__(self, model: str) -> None:
        # Both libraries send telemetry unless it is disabled before they are imported.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        import onnxruntime
        from tokenizers import Tokenizer

        onnxruntime.disable_telemetry_events()  # for builds that ignore the variable
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # callers already run in parallel threads
        config = json.loads(_fetch_model_file(model, "tokenizer.json").read_bytes())
        config |= {"padding": None, "truncation": None}
        tokenizer: Any = Tokenizer.from_str(json.dumps(config))
        # From tokenizers 1.0, only a compiled tokenizer can encode.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        onnx_path = str(_fetch_model_file(model, WEIGHTS_FILE))
        self._session = onnxruntime.InferenceSession(onnx_path, options, ["CPUExecutionProvider"])

    def _tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(replace_lone_surrogates(text)).ids)

    def encode(self, text: str) -> NDArray[np.float32]:
        """Return the sum of the text's token vectors, scaled to unit length."""
        import numpy as np

        start_id, *token_ids, end_id = self._tokenize(text)
        window_sums = []
        # Windows have equal sizes, so that the last one is never a few tokens without context.
        for window in np.array_split(token_ids, max(1, -(-len(token_ids) // _MAX_WINDOW_TOKENS))):
            input_ids = np.array([[start_id, *window, end_id]], dtype=np.int64)
            tensors = {
                "input_ids": input_ids,
                "attention_mask": np.ones_like(input_ids),
                "token_type_ids": np.zeros_like(input_ids),
            }
            inputs = {node.name: tensors[node.name] for node in self._session.get_inputs()}
            token_vectors = self._session.run(None, inputs)[0][0]
            window_sums.append(token_vectors.sum(axis=0))
        embedding: NDArray[np.float32] = np.sum(window_sums, axis=0)
        embedding /= np.linalg.norm(embedding)
        return embedding

    def compute_unsupported_fraction(self, text: str) -> float:
        """Return the fraction of letters that are in a script that the vocabulary does not cover.

        For a text without letters, return the fraction of unknown tokens.
        """
        if scripts := [_get_script(character) for character in text if character.isalpha()]:
            return sum(not self._supports_script(script) for script in scripts) / len(scripts)
        tokens = [*map(self._tokenizer.id_to_token, self._tokenize(text)[1:-1])]
        return sum(token in ("[UNK]", "<unk>") for token in tokens) / max(1, len(tokens))

    def _supports_script(self, script: str) -> bool:
        return script == "LATIN" or self._token_counts_by_script[script] >= _MIN_TOKENS_PER_SCRIPT

    @cached_property
    def _token_counts_by_script(self) -> Counter[str]:
        token_ids = range(self._tokenizer.get_vocab_size())
        tokens = (self._tokenizer.decode([token_id]) for token_id in token_ids)
        first_letters = (next(filter(str.isalpha, token), "") for token in tokens)
        return Counter(map(_get_script, filter(None, first_letters)))


_load_encoder = cache(_Encoder)


def _get_script(letter: str) -> str:
    """Return the first word of a letter's Unicode name. Japanese kana count as "CJK"."""
    script = unicodedata.name(letter, "UNKNOWN").replace("-", " ").split()[0]
    return "CJK" if script in ("HIRAGANA", "KATAKANA") else script


def _fetch_model_file(model: str, name: str) -> Path:
    """Return the path of a model's file, downloading it unless `model` is a directory."""
    if Path(model).is_dir():
        if not Path(model, name).is_file():
            raise EvalkitError(f"The embedding model in {model} has no {name}.")
        return Path(model, name)
    from huggingface_hub import hf_hub_download

    repository, _, revision = model.partition("@")
    try:
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # the client, its transports and the disk share no base class
        raise EvalkitError(
            f"Could not download {name} of the embedding model {repository}. It is needed once:"
            " connect to huggingface.co, set HF_ENDPOINT (and HF_TOKEN) for a mirror, or set"
            f" HF_HOME to a copy of another machine's Hugging Face cache. Cause: {error}"
        ) from error
