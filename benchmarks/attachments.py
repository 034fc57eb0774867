"""Measure peak memory and file sizes for 200 images of 1 MB, with a model and a judge.

Usage: python benchmarks/attachments.py [IMAGE_COUNT]
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

from peak_memory import measure_command
from PIL import Image

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from provider import FAKE_API_KEY, MockProvider, MockReply

IMAGE_SIDE_PX = 578  # an uncompressed PNG of this size is 1 MB
SUITE_YAML = """
name: scans
cases: cases.jsonl
task: {model: claude-sonnet-5-6, system: Read the total.}
scorers: [exact, judge: The total is the one in the image.]
"""


def write_suite(directory, image_count):
    """Write a suite that has one image of random pixels per case."""
    lines = []
    for index in range(image_count):
        pixels = random.Random(index).randbytes(3 * IMAGE_SIDE_PX**2)
        image = Image.frombytes("RGB", (IMAGE_SIDE_PX, IMAGE_SIDE_PX), pixels)
        image.save(directory / f"{index}.png", compress_level=0)
        lines.append(json.dumps({"attachments": [f"{index}.png"], "expected": "12"}))
    (directory / "cases.jsonl").write_text("\n".join(lines))
    (directory / "suite.yaml").write_text(SUITE_YAML)


def main(image_count=200):
    with tempfile.TemporaryDirectory() as temporary_directory, MockProvider() as provider:

        def handle_request(body):
            provider.requests.clear()  # the mock would otherwise keep every image in memory
            is_judge = "output_config" in body
            text = '{"explanation": "", "verdict": "pass"}' if is_judge else "12"
            return MockReply(text, usage={"input_tokens": 500, "output_tokens": 10})

        provider.reply_handler = handle_request
        directory = Path(temporary_directory)
        write_suite(directory, image_count)
        os.environ |= {"ANTHROPIC_BASE_URL": provider.url, "ANTHROPIC_API_KEY": FAKE_API_KEY}
        for command in ("run .", "accept .", "check .", "report --out report"):
            seconds, _, peak_mb = measure_command(command, directory)
            print(
                f"{command}: {peak_mb:.0f} MB for all of its processes, {seconds:.0f} s", flush=True
            )
        for path in sorted([*directory.glob("*.baseline.*"), *directory.glob("*/*.*")]):
            print(f"{path.name}: {path.stat().st_size / 1000:,.0f} KB")
        provider.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
