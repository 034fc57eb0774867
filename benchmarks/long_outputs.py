"""Measure each command's peak memory and disk use for 2,000 outputs of 100 KB. Linux only.

Usage: python benchmarks/long_outputs.py [CASE_COUNT]

Each case has a distinct output, which is the same in every trial. The edited prompt changes every
output, and makes every case fail.
"""

import json
import sys
import tempfile
from pathlib import Path

from peak_memory import measure_command

OUTPUT_LENGTH = 100_000
TASK_SOURCE = f"""
import functools, random

@functools.cache
def generate_text():
    rng = random.Random(0)
    words = ["".join(rng.choices("aeioubdklmnprst", k=6)) for _ in range(3000)]
    return " ".join(rng.choices(words, k=1_000_000))

async def write(input, prompt):
    start = int(input) * 3001 % (len(generate_text()) - {OUTPUT_LENGTH})
    return f"{{prompt}} {{input}} {{generate_text()[start : start + {OUTPUT_LENGTH}]}}"
"""
SUITE_YAML = """
name: long
cases: cases.jsonl
task: {function: "writer:write", system_file: prompt.md}
scorers: [{regex: {pattern: "^Summary"}}]
"""
COMMANDS = [
    "run .",
    "accept .",
    "check .",
    "report --out passed",
    "check . --prompt edited.md",
    "report --out blocked",
    "check . --prompt edited.md --report blocked",
]


def sum_sizes_mb(paths):
    return sum(path.stat().st_size for path in paths) / 1e6


def write_suite(directory, case_count):
    files = {
        "writer.py": TASK_SOURCE,
        "suite.yaml": SUITE_YAML,
        "cases.jsonl": "".join(json.dumps({"input": str(n)}) + "\n" for n in range(case_count)),
        "prompt.md": "Summary",
        "edited.md": "Essay",
    }
    for name, text in files.items():
        (directory / name).write_text(text)


def main(case_count=2000):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_suite(directory, case_count)
        print("| | seconds | largest process, MB | all processes, MB | store, MB |")
        print("|---|--:|--:|--:|--:|")
        for command in COMMANDS:
            expected_exit_code = 1 if "edited" in command else 0
            seconds, *peaks_mb = measure_command(command, directory, expected_exit_code)
            store_mb = sum_sizes_mb(directory.glob("store/*"))
            sizes = " | ".join(f"{size_mb:,.0f}" for size_mb in (*peaks_mb, store_mb))
            print(f"| `evalkit {command}` | {seconds:.1f} | {sizes} |", flush=True)
        for path in sorted([*directory.glob("*.baseline.jsonl"), *directory.glob("*/long.*")]):
            print(f"{path.relative_to(directory)}: {sum_sizes_mb([path]):.1f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
