"""Read access to the files of a git commit."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evalkit.errors import BaselineError
from evalkit.gate.baseline import Baseline
from evalkit.gate.baseline_file import BASELINE_SUFFIX, parse_baseline
from evalkit.storage.paths import find_git_root

_UNKNOWN_REF = "git knows no such ref. In CI, fetch it first (fetch-depth: 0)."


class Commit(NamedTuple):
    """A commit of the repository at `root`. Each method raises BaselineError if git fails.

    Attributes:
        ref: The name that the user gave, for messages.
        root: The repository's top directory.
        id: The commit's hash.
    """

    ref: str
    root: Path
    id: str = ""

    @classmethod
    def from_ref(cls, ref: str, directory: Path) -> "Commit":
        """Resolve `ref` to its merge base with HEAD, or to itself if they have none."""
        commit = cls(ref, find_git_root(directory.resolve()) or directory)
        name = f"{ref}^{{commit}}"
        output = commit._run_git("rev-parse", "--verify", "--quiet", "--end-of-options", name)
        with suppress(BaselineError):  # later commits on `ref` are not changes of this branch
            output = commit._run_git("merge-base", output.decode().strip(), "HEAD")
        return commit._replace(id=output.decode().strip())

    def find_commit_before_deletion(self, path: Path) -> "Commit":
        """Return the parent of the last commit that deleted `path`, or this commit if none did."""
        pathspec = f":(literal){os.path.relpath(path.resolve(), self.root)}"
        output = self._run_git("log", "-1", "--format=%H^", "--diff-filter=D", "--", pathspec)
        return self._replace(id=output.decode().strip() or self.id)

    def list_baseline_paths(self) -> list[Path]:
        """List the absolute path of every baseline in the commit."""
        names = os.fsdecode(self._run_git("ls-tree", "-rz", "--name-only", self.id))
        return [self.root / name for name in names.split("\0") if name.endswith(BASELINE_SUFFIX)]

    def read_file(self, path: Path) -> bytes:
        """Return the content that `path` has in the commit."""
        name = Path(os.path.relpath(path.resolve(), self.root)).as_posix()
        return self._run_git("cat-file", "blob", f"{self.id}:{name}")

    def read_baseline(self, path: Path) -> Baseline:
        """Parse the baseline that `path` holds in the commit."""
        return parse_baseline(self.read_file(path), f"{path.name} at {self.ref}")

    def _run_git(self, *arguments: str) -> bytes:
        try:
            process = subprocess.run(["git", *arguments], cwd=self.root, capture_output=True)
        except OSError as error:
            raise BaselineError(f"--base {self.ref}: git could not be run: {error}.") from error
        if process.returncode:
            stderr = process.stderr.decode(errors="replace").strip()
            raise BaselineError(f"--base {self.ref}: {stderr or _UNKNOWN_REF}")
        return process.stdout
