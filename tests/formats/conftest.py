import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import evalkit as ek


@pytest.fixture
def open_sample(isolated, monkeypatch):
    """A function that restores a copy of a sample as the working directory and loads its suite."""

    def restore_sample(sample_directory):
        shutil.copytree(Path(__file__).parent / sample_directory, "sample")
        monkeypatch.chdir("sample")
        directory_json = json.dumps(str(Path.cwd().resolve()))
        sql_dump = (
            Path("store.sql").read_text("utf-8").replace('"dir":"."', f'"dir":{directory_json}')
        )
        evalkit_home = Path(os.environ["EVALKIT_HOME"])
        evalkit_home.mkdir()
        with closing(sqlite3.connect(evalkit_home / "store.sqlite")) as db:
            db.executescript(sql_dump)
        return ek.Suite.load(".")

    return restore_sample
