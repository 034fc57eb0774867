import sys

import pytest


@pytest.fixture
def isolated_imports(monkeypatch, tmp_path):
    """Hide modules that other tests created under the same names, and disable bytecode caching."""
    filtered_path = [entry for entry in sys.path if not entry.startswith(str(tmp_path.parent))]
    monkeypatch.setattr(sys, "path", filtered_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name in sys.modules.keys() & {"app", "checks", "config", "rubrics", "helpers", "rules"}:
        del sys.modules[name]
