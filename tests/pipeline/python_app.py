"""An app that uses only the standard library, so that it starts quickly as a command or server.

Usage: python python_app.py answer [--stream] | follow-up | pause PORT | serve PORT [OPTION...]
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit


@contextmanager
def open_response(url, body, headers=None):
    """POST `body` as JSON, without normalizing the URL's path, and yield the response."""
    parts = urlsplit(url)
    default_headers = {
        "content-type": "application/json",
        "anthropic-version": "2023-06-01",
        "x-api-key": os.environ["ANTHROPIC_API_KEY"],
    }
    target = url.partition(parts.netloc)[2]
    with closing(HTTPConnection(parts.netloc, timeout=30)) as connection:
        connection.request("POST", target, json.dumps(body), default_headers | (headers or {}))
        yield connection.getresponse()


def post_json(url, body, headers=None):
    """Return the body of the response. Raise a RuntimeError unless its status is 200."""
    with open_response(url, body, headers) as response:
        text = response.read().decode()
    if response.status != 200:
        raise RuntimeError(f"Status {response.status}: {text}")
    return text


def send_message(text, stream=False, headers=None):
    """Send `text` to the Messages API, and return the text of the reply."""
    messages = [{"role": "user", "content": text}]
    body = {"model": "claude-haiku-4-5", "max_tokens": 100, "messages": messages, "stream": stream}
    response_text = post_json(f"{os.environ['ANTHROPIC_BASE_URL']}/v1/messages", body, headers)
    if not stream:
        return json.loads(response_text)["content"][0]["text"]
    lines = response_text.splitlines()
    events = [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data:")]
    return "".join(event.get("delta", {}).get("text", "") for event in events)


def send_follow_up(text):
    """Send `text` to the Responses API, then continue that response with follow_up.txt."""
    response = {}
    for content in (text, Path("follow_up.txt").read_text()):
        body = {"model": "gpt-4o-mini", "input": [{"role": "user", "content": content}]}
        body |= {"previous_response_id": response["id"]} if response else {}
        response = json.loads(post_json(f"{os.environ['OPENAI_BASE_URL']}/responses", body))
    return response["output"][-1]["content"][0]["text"]


def pause_until_released(port):
    """Send the base URL variables to the test at `port`, and wait until it disconnects."""
    base_urls = {name: os.environ.get(name) for name in ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL")}
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(json.dumps(base_urls).encode() + b"\n")
        connection.recv(1)


def append_record(filename, record):
    with Path(filename).open("a") as file:
        file.write(json.dumps(record) + "\n")


def shut_down_slowly(*_):
    time.sleep(0.5)
    Path("shutdown.txt").write_text("complete")
    os._exit(0)


def serve_answers(options):
    """Answer cases over HTTP. Log process ids to pids.jsonl and requests to requests.jsonl."""

    class RequestHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            text = json.loads(self.rfile.read(int(self.headers["content-length"])))["input"]
            traceparent = self.headers["traceparent"]
            append_record("requests.jsonl", {"input": text, "traceparent": traceparent})
            headers = {"traceparent": traceparent} if options.forward_traceparent else {}
            if text == options.crash_input:
                print("out of memory", flush=True)
                os._exit(7)
            if text == options.slow_input:
                time.sleep(1)
            output = send_message(text, headers=headers)
            if text == options.untraced_input:
                send_message("untraced")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(output.encode())

    append_record("pids.jsonl", os.getpid())
    if options.spawn_child:
        child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(120)"])
        append_record("pids.jsonl", child.pid)
    if options.slow_shutdown:
        signal.signal(signal.SIGTERM, shut_down_slowly)
    if options.warm_up:
        send_message("warm-up")
    print("." * options.log_bytes, flush=True)
    time.sleep(options.startup_delay_s)
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer(("127.0.0.1", options.port), RequestHandler).serve_forever()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("mode", choices=["answer", "follow-up", "pause", "serve"])
    parser.add_argument("port", type=int, nargs="?")
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--forward-traceparent", action="store_true")
    parser.add_argument("--untraced-input", help="the input that causes an extra, untraced request")
    parser.add_argument("--crash-input", help="the input that makes the server exit")
    parser.add_argument("--slow-input", help="the input whose model call is delayed by 1 s")
    parser.add_argument("--slow-shutdown", action="store_true")
    parser.add_argument("--spawn-child", action="store_true")
    parser.add_argument("--warm-up", action="store_true", help="call the model before listening")
    parser.add_argument("--log-bytes", type=int, default=0, help="bytes to print before listening")
    parser.add_argument("--startup-delay-s", type=float, default=0)
    options = parser.parse_args()
    if options.mode == "serve":
        serve_answers(options)
        return
    text = json.load(sys.stdin)["input"]
    if options.mode == "answer":
        text = send_message(text, options.stream)
    elif options.mode == "follow-up":
        text = send_follow_up(text)
    else:
        pause_until_released(options.port)
    print(text)


if __name__ == "__main__":
    main()
