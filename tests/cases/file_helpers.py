"""Helpers that write case files and read their columns."""

from pathlib import Path

from evalkit.cases import (
    read_cases,
)

CHAT_MESSAGES = [{"role": "user", "content": "Hi"}]


def write_case_file(path, content):
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_column(source, column_name, **column_mapping):
    return [case.get(column_name) for case in read_cases(source, column_mapping)]
