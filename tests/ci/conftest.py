import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

import evalkit as ek


@pytest.fixture
def run_check(tmp_path):
    """Return a function that checks `current_outputs` and returns the check's summary.

    `baseline_outputs` is accepted as the baseline first, unless it is None.
    Only the output "yes" passes.
    """

    def check_outputs(
        baseline_outputs,
        current_outputs,
        name="demo",
        category=lambda index: "ab"[index % 2],
        **gate,
    ):
        def make_suite(outputs):
            cases = [
                {
                    "id": f"c{index}",
                    "input": f"q{index}",
                    "expected": "yes",
                    "category": category(index),
                }
                | {"out": output}
                for index, output in enumerate(outputs)
            ]
            rules = gate | {"baseline": baseline_outputs is not None}
            task = ek.Recorded("out")
            return ek.Suite(cases, task, ek.exact(), name=name, dir=tmp_path, gate=rules)

        if baseline_outputs is not None:
            make_suite(baseline_outputs).accept(reason="a start", progress=False)
        return make_suite(current_outputs).check(progress=False).summary

    return check_outputs


class _RecordingHandler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def dispatch_request(self):
        url = urlsplit(self.path)
        request_body = self.rfile.read(int(self.headers["content-length"] or 0))
        request = SimpleNamespace(method=self.command, path=url.path, headers=self.headers)
        request.query = dict(parse_qsl(url.query))
        request.json = request_body and json.loads(request_body)
        self.server.requests.append(request)
        status, body, *headers = self.server.handler(request)
        if status:  # Status 0 drops the connection
            self.send_response(status)
            for name, value in dict(*headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    do_GET = do_POST = do_PATCH = dispatch_request


@pytest.fixture
def start_server():
    """Return a function that starts a loopback HTTP server, which records its `requests`.

    The server's `handler` maps a request to (status, body[, headers]).
    """
    servers = []

    def start_with_handler(handler):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _RecordingHandler)
        servers.append(server)
        server.handler = handler
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    yield start_with_handler
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def slack_server(start_server, monkeypatch):
    server = start_server(lambda request: (200, "ok"))
    monkeypatch.setenv("SLACK_WEBHOOK_URL", f"{server.url}/services/T0/B0/CANARY")
    return server


@pytest.fixture
def github_server(start_server, tmp_path, monkeypatch):
    """A mock GitHub API, with the environment of an Actions job on pull request 7.

    `user` is the owner of the token, by default the Actions bot.
    """

    def handle_github_request(request):
        if request.headers["authorization"] != "Bearer ghs_CANARY":
            return 401, {}
        match request.method, request.path.removeprefix("/api/v3").split("/")[1:]:
            case "GET", ["user"]:
                return (200, server.user) if server.user["type"] == "User" else (403, {})
            case "GET", ["repos", "o", "r", "issues", "7", "comments"]:
                page_size = min(int(request.query.get("per_page", 30)), 100)
                offset = (int(request.query["page"]) - 1) * page_size
                return 200, server.comments[offset:][:page_size]
            case _ if len(request.json["body"]) > 65_536:
                return 422, {}
            case "POST", ["repos", "o", "r", "issues", "7", "comments"]:
                new_comment = {"id": len(server.comments), "user": server.user}
                server.comments.append(new_comment | request.json)
                return 201, {}
            case "PATCH", ["repos", "o", "r", "issues", "comments", comment_id]:
                server.comments[int(comment_id)] |= request.json
                return 200, {}
        return 404, {}

    server = start_server(handle_github_request)
    server.comments = []
    server.user = {"login": "github-actions[bot]", "type": "Bot"}
    server.summary_path = tmp_path / "summary.md"
    server.event_path = tmp_path / "event.json"
    server.event_path.write_text('{"pull_request": {"number": 7}}')
    variables = {"API_URL": f"{server.url}/api/v3", "TOKEN": "ghs_CANARY", "REPOSITORY": "o/r"}
    variables |= {
        "STEP_SUMMARY": server.summary_path,
        "EVENT_PATH": server.event_path,
        "JOB": "gate",
    }
    for name, value in (variables | {"SERVER_URL": server.url, "RUN_ID": 5}).items():
        monkeypatch.setenv(f"GITHUB_{name}", str(value))
    return server
