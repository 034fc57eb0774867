"""A git repository with one suite, which tests edit and check through the CLI."""

import json
import subprocess
from pathlib import Path

import yaml

# The app reads its responses from answers.json, which is not part of the task fingerprint.
# A list of responses is cycled through, one per call. The response "error" raises ValueError.
APP = """
import json
from collections import Counter
from pathlib import Path

call_counts = Counter()


def answer(input):
    responses = json.loads(Path(__file__).with_name("answers.json").read_text())
    response = responses.get(input, "yes")
    call_counts[input] += 1
    if isinstance(response, list):
        response = response[(call_counts[input] - 1) % len(response)]
    if response == "error":
        raise ValueError("down")
    return response


def quality(output):
    return 0.05 if "sloppy" in output else 0.95
"""


def run_git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    process = subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)
    return process.stdout.decode()


class GitProject:
    """A repository in the working directory, with a suite in `evals/`.

    The cases c0, c1... expect "yes", which the app returns unless `set_answer` overrides it.
    Changes to `cases`, `answers` and `suite_config` are written to disk before each command.
    """

    def __init__(self, evalkit, case_count=100, category_count=0, **suite_options):
        self.evalkit = evalkit
        self.suite_directory = Path("evals")
        self.answers = {}
        self.cases = [self.build_case(index, category_count) for index in range(case_count)]
        self.suite_config = {"cases": "cases.jsonl", "task": {"function": "app:answer"}}
        self.suite_config |= {"scorers": ["exact"]} | suite_options
        run_git("init", "-b", "main")
        self.suite_directory.mkdir()
        (self.suite_directory / "app.py").write_text(APP)

    @staticmethod
    def build_case(index, category_count=0):
        category = {"category": f"k{index % category_count}"} if category_count else {}
        return {"id": f"c{index}", "input": f"q{index}", "expected": "yes"} | category

    @property
    def baseline_path(self):
        suite_name = self.suite_config.get("name", self.suite_directory.name)
        return self.suite_directory / f"{suite_name}.baseline.jsonl"

    def set_answer(self, answer, indices):
        self.answers |= {f"q{index}": answer for index in indices}

    def update_cases(self, indices, **columns):
        for index in indices:
            self.cases[index] |= columns

    def write_files(self):
        self._write_if_changed("suite.yaml", yaml.safe_dump(self.suite_config))
        self._write_if_changed("answers.json", json.dumps(self.answers))
        lines = (json.dumps(case) + "\n" for case in self.cases)
        self._write_if_changed("cases.jsonl", "".join(lines))

    def _write_if_changed(self, name, text):
        file = self.suite_directory / name
        if not file.exists() or file.read_text() != text:
            file.write_text(text)

    def run_command(self, command, *flags):
        self.write_files()
        return self.evalkit(command, self.suite_directory, *flags)

    def check(self, *flags):
        """Return the parsed output of `check --json`, with the exit code under "exit"."""
        result = self.run_command("check", "--json", *flags)
        return json.loads(result.stdout) | {"exit": result.exit_code}

    def accept(self, *flags):
        result = self.run_command("accept", *flags)
        assert result.exit_code == 0, result.output
        return result.stdout

    def assert_accept_rejected(self, *flags):
        """Assert that `accept` exits with 2 and leaves the baseline unchanged. Return stderr."""
        original_content = self.baseline_path.read_bytes() if self.baseline_path.exists() else None
        result = self.run_command("accept", *flags)
        assert result.exit_code == 2, result.output
        assert original_content == (
            self.baseline_path.read_bytes() if self.baseline_path.exists() else None
        )
        return result.stderr

    def commit_all(self):
        """Write and commit all files, so that `--base main` compares against them."""
        self.write_files()
        run_git("add", "-A")
        run_git("commit", "--allow-empty", "-m", "change")

    def commit_baseline(self):
        self.accept()
        self.commit_all()
        return self
