"""Measure the latency that the proxy adds to a request, against a loopback server.

Usage: python benchmarks/proxy_latency.py [REQUEST_COUNT]

One trial of a command alternates direct and proxied requests on kept-alive connections. The cache
is empty, so each proxied reply is looked up, priced and stored. The server, the proxy and the
command are separate processes.
"""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from contextlib import chdir
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

SCRIPT = Path(__file__).resolve()
sys.path.append(str(SCRIPT.parent.parent / "tests"))
from provider import FAKE_API_KEY, MockProvider  # noqa: E402

DEFAULT_REQUEST_COUNT = 1000
WARMUP_REQUEST_COUNT = 20
HEADERS = {
    "content-type": "application/json",
    "anthropic-version": "2023-06-01",
    "x-api-key": FAKE_API_KEY,
}


def serve_replies(url_queue):
    """Run the mock provider until the process ends."""
    url_queue.put(MockProvider().url)
    time.sleep(10**6)


def measure_request(connection, base_path, text, stream):
    """Return the milliseconds until a stream's first body byte, or until a plain reply's last."""
    messages = [{"role": "user", "content": text}]
    body = {"model": "claude-haiku-4-5", "max_tokens": 100, "messages": messages, "stream": stream}
    payload = json.dumps(body).encode()
    start_time = time.perf_counter()
    connection.request("POST", f"{base_path}/v1/messages", payload, HEADERS)
    response = connection.getresponse()
    response.read(1 if stream else None)
    latency_ms = (time.perf_counter() - start_time) * 1000
    response.read()
    assert response.status == 200, response.status
    return latency_ms


def run_client(direct_url, request_count):
    """Act as the command: print the latencies in milliseconds, by request kind and route."""
    urls = {"direct": urlsplit(direct_url), "proxied": urlsplit(os.environ["ANTHROPIC_BASE_URL"])}
    connections = {route: HTTPConnection(url.netloc) for route, url in urls.items()}
    latencies_ms = {}
    for kind, stream in (("plain reply", False), ("first byte of a stream", True)):
        latencies_ms[kind] = {route: [] for route in urls}
        for index in range(-WARMUP_REQUEST_COUNT, request_count):
            for route, url in urls.items():
                text = f"Where is parcel {index}"
                latency_ms = measure_request(connections[route], url.path, text, stream)
                if index >= 0:
                    latencies_ms[kind][route].append(latency_ms)
    print(json.dumps({"output": latencies_ms}))


def compute_median_and_p95(values):
    return statistics.median(values), statistics.quantiles(values, n=20)[-1]


def main(request_count):
    import evalkit as ek

    url_queue = multiprocessing.Queue()
    multiprocessing.Process(target=serve_replies, args=[url_queue], daemon=True).start()
    url = url_queue.get()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ.update(EVALKIT_HOME=directory, ANTHROPIC_BASE_URL=url)
        task = ek.Command([sys.executable, SCRIPT, "--client", url, request_count])
        [trial] = ek.Suite([{"input": "measure"}], task, [ek.regex(".")]).run(progress=False)
    assert not trial.error, trial.error
    assert trial.cost_usd, "The requests did not go through the proxy."
    print("| request | statistic | direct, ms | proxied, ms | added, ms |")
    print("|---|---|--:|--:|--:|")
    for kind, latencies_ms in json.loads(trial.output).items():
        direct_ms = compute_median_and_p95(latencies_ms["direct"])
        proxied_ms = compute_median_and_p95(latencies_ms["proxied"])
        for name, direct, proxied in zip(("median", "p95"), direct_ms, proxied_ms, strict=True):
            print(f"| {kind} | {name} | {direct:.2f} | {proxied:.2f} | {proxied - direct:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--client"]:
        run_client(sys.argv[2], int(sys.argv[3]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else DEFAULT_REQUEST_COUNT)
