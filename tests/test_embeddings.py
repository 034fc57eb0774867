import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import example, given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit.scorers.embeddings import DEFAULT_MODEL, DEFAULT_MODEL_REVISION, WEIGHTS_FILE, embed

TEXT_STRATEGY = st.text(st.characters(exclude_categories=()), max_size=20)


def run_python(code, **environment):
    """Run `code` in a new interpreter with no model loaded, and return its stdout and stderr."""
    script = f"import sys\nfrom evalkit.scorers.embeddings import embed\n{code}"
    command = [sys.executable, "-c", script]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    return process.stdout + process.stderr


def test_paraphrase_is_more_similar_than_an_unrelated_text():
    refund, paraphrase, other = embed(["I want a refund", "Give my money back", "The app crashes"])
    assert refund @ paraphrase > refund @ other + 0.3


@settings(max_examples=20)
@given(st.lists(TEXT_STRATEGY, max_size=3))
@example([])
@example(["", " ", "\ud83d", "\x00\x1b", "[SEP]"])
def test_any_text_is_embedded_as_a_unit_vector(texts):
    vectors = embed(texts)
    assert vectors.shape == (len(texts), 384)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)


def test_embedding_is_independent_of_batch_and_thread():
    texts = [f"order {number} is {'very ' * number}late" for number in range(16)]
    with ThreadPoolExecutor(16) as pool:
        individual_vectors = np.vstack(list(pool.map(lambda text: embed([text]), texts)))
    # The model ignores case, so uppercase texts have the same tokens but miss the cache.
    assert np.array_equal(individual_vectors, embed([text.upper() for text in texts]))


def test_the_end_of_a_long_text_counts_as_much_as_its_start():
    weather, invoice = "It rained all day in the hills. ", "The invoice charged my card twice. "
    topic_first, topic_last, topic = embed(
        [invoice * 36 + weather * 36, weather * 36 + invoice * 36, invoice]
    )
    assert topic_last @ topic == pytest.approx(topic_first @ topic, abs=0.1)
    assert topic_last @ topic > embed([weather])[0] @ topic + 0.2


def test_mutating_a_result_does_not_affect_later_calls():
    embed(["hello"])[:] = 0
    assert embed(["hello"]).any()


def test_string_instead_of_a_list_is_rejected():
    with pytest.raises(TypeError, match="list of texts"):
        embed("hello")


def test_a_cached_model_loads_once_and_opens_no_connection():
    embed(["fill the cache"])
    code = """
from concurrent.futures import ThreadPoolExecutor
from evalkit.scorers import embeddings

def reject_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print(event)
        raise SystemExit

sys.addaudithook(reject_network_access)
rows = list(ThreadPoolExecutor(16).map(embed, [[letter] for letter in "abcdefghijklmnop"]))
print(len(rows), "rows,", embeddings._load_encoder.cache_info().misses, "load")
"""
    assert run_python(code).strip() == "16 rows, 1 load"


def test_failed_download_error_suggests_hf_endpoint(tmp_path):
    output = run_python("embed(['hello'])", HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert "EvalkitError: Could not download" in output
    assert "HF_ENDPOINT" in output


def test_a_mirror_is_sent_the_token(tmp_path):
    authorization_headers = []

    class MirrorHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            authorization_headers.append(self.headers["Authorization"])
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), MirrorHandler) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        mirror_url = f"http://127.0.0.1:{mirror.server_port}"
        run_python(
            "embed(['a'])", HF_HOME=str(tmp_path), HF_ENDPOINT=mirror_url, HF_TOKEN="for-the-mirror"
        )
        mirror.shutdown()
    assert set(authorization_headers) == {"Bearer for-the-mirror"}


def test_custom_model_is_used_with_its_own_vocabulary():
    """Use the default model's weights, with 1,000 tokens replaced by Chinese characters."""
    files = [
        hf_hub_download(DEFAULT_MODEL, name, revision=DEFAULT_MODEL_REVISION)
        for name in ("tokenizer.json", WEIGHTS_FILE)
    ]
    tokenizer_config = json.loads(Path(files[0]).read_bytes())
    vocabulary = tokenizer_config["model"]["vocab"]
    chinese_characters = (
        character for character in map(chr, range(0x4E00, 0x9FFF)) if character not in vocabulary
    )
    tokenizer_config["model"]["vocab"] = {
        next(chinese_characters) if 3000 <= token_id < 4000 else token: token_id
        for token, token_id in vocabulary.items()
    }
    Path("own/onnx").mkdir(parents=True)
    Path("own/tokenizer.json").write_text(json.dumps(tokenizer_config))
    Path("own", WEIGHTS_FILE).symlink_to(files[1])
    cases = [
        {"id": str(n), "output": text, "expected": "丁丂"}
        for n, text in enumerate(["丁丂", "丽丼"])
    ]
    run = ek.Suite(cases, ek.Recorded(), [ek.similar(0.99, model="own")]).run()
    assert [trial.status for trial in run] == ["pass", "fail"]
    assert ek.similar(model="own").compute_fingerprint() != ek.similar().compute_fingerprint()
    with pytest.raises(ek.EvalkitError, match=r"has no tokenizer\.json"):
        embed(["a"], model="own/onnx")
