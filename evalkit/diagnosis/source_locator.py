"""Search for the file and line that contain a sentence of an app's instructions."""

import re
import subprocess
from contextlib import suppress
from itertools import filterfalse, islice
from pathlib import Path

from evalkit._utils.text import format_list
from evalkit.storage.paths import find_git_root
from evalkit.tasks.instructions import PLACEHOLDER_PATTERN

_MAX_FILE_COUNT = 20_000  # applies only outside a git repository
_MAX_FILE_BYTES = 1_000_000
_EXCLUDED_PATH_PATTERN = re.compile(  # packages, data, and reports that quote the prompt
    r"(^|/)(\.|node_modules/)|-packages/|\.(jsonl|csv|tsv|html|ipynb|xml|log|pyc|gz)$"
)
# Also matches escapes, and the quotes and prefixes between concatenated string literals.
_WORD_SEPARATOR_PATTERN = r"(?:\\[nt]|\W|\b[fr](?=[\"']))+"


class SourceLocator:
    """Finds sentences of an app's instructions in the files of its project.

    Args:
        directory: The suite's directory. The search covers its git repository, or else the working
            directory if that contains it, or else `directory` itself.
        instructions: The app's instructions. If several files contain a sentence, the one that
            contains the most lines of `instructions` is selected.
    """

    def __init__(self, directory: Path, instructions: str) -> None:
        default_root = Path.cwd() if directory.is_relative_to(Path.cwd()) else directory
        root = find_git_root(directory) or default_root
        self._lines = instructions.split("\n")
        self._sources: dict[str, str] = {}
        for path in filterfalse(_EXCLUDED_PATH_PATTERN.search, _list_files(root)):
            with suppress(OSError, UnicodeDecodeError):
                if (root / path).is_file() and (root / path).stat().st_size <= _MAX_FILE_BYTES:
                    self._sources[path] = (root / path).read_text("utf-8")

    def find_sentence(self, sentence: str) -> tuple[str, int] | None:
        """Return the relative path and line number of `sentence`, or None if no file has it.

        Other files that match equally well are listed in parentheses after the path.
        """
        if not (words := re.findall(r"\w+", max(PLACEHOLDER_PATTERN.split(sentence), key=len))):
            return None
        pattern = re.compile(_WORD_SEPARATOR_PATTERN.join(words))
        longest_word = max(words, key=len)  # a fast test that excludes most files
        matches = []
        for path, source in self._sources.items():
            if longest_word in source and (match := pattern.search(source)):
                is_exact = sentence in source
                start = source.find(sentence) if is_exact else match.start()
                rank = -sum(line in source for line in self._lines if line), not is_exact
                matches.append((rank, len(source), path, source.count("\n", 0, start) + 1))
        if not matches:
            return None
        (best_rank, _, best_path, line_number), *others = sorted(matches)
        if tied_paths := [path for rank, _, path, _ in others if rank == best_rank]:
            best_path += f" (the same text is in {format_list(tied_paths)})"
        return best_path, line_number

    def find_deletion(self, line_number: int) -> tuple[str, int] | None:
        """Return the path and line number of a deletion at `line_number` of the instructions.

        Returns None unless the adjacent lines that are found are all in one file.
        """
        adjacent_lines = filter(None, self._lines[max(line_number - 2, 0) : line_number])
        locations = list(filter(None, map(self.find_sentence, adjacent_lines)))
        return locations[-1] if len({path for path, _ in locations}) == 1 else None


def _list_files(root: Path) -> list[str]:
    """List the relative paths under `root`, except those that git ignores."""
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        output = subprocess.check_output(command, cwd=root, stderr=subprocess.DEVNULL)
        return output.decode(errors="surrogateescape").split("\0")
    return [path.relative_to(root).as_posix() for path in islice(root.rglob("*"), _MAX_FILE_COUNT)]
