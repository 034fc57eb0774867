"""Fingerprints of deep and large inputs, and the code that they exclude."""

import sys
from pathlib import Path

import pytest
from scorers.sample_projects import (
    CASES,
    build_scorer_suite,
    import_project_module,
    is_stale,
    load_sample_scorer,
    record_baseline,
    write_project,
)

import evalkit as ek
from evalkit._utils.fingerprint import compute_fingerprint

pytestmark = pytest.mark.usefixtures("isolated_imports")


def test_fingerprint_handles_deeply_nested_code_and_data():
    elif_branches = "".join(
        f"    elif output == '{index}': return {index}\n" for index in range(600)
    )
    sample = (
        "TREE = [0]\nfor _ in range(2000): TREE = [TREE, TREE]\n"
        f"def check(output, tree=TREE):\n"
        f"    if not tree: return 0\n{elif_branches}    else: return <<1||2>>"
    )
    assert compute_fingerprint(load_sample_scorer(sample)) != compute_fingerprint(
        load_sample_scorer(sample, edited=True)
    )


def test_fingerprinting_imports_no_module_and_triggers_no_lazy_object():
    sample = """
        import config
        def check(output):
            if not output:
                import app.heavy, not_installed
                return app.heavy.model(config.settings, not_installed)
            return True
        # config.py
        class Lazy:
            def __getattr__(self, name): raise SystemExit(name)
            __class__ = property(lambda self: 1 / 0)
        settings = Lazy()
        # app/__init__.py
        raise SystemExit
        # app/heavy.py
        def model(): return <<1||2>>
    """
    assert not is_stale(record_baseline(ek.Suite.load(write_project(sample))))
    assert is_stale(ek.Suite.load(write_project(sample, edited=True)))


def test_installed_packages_are_ignored_unless_they_define_the_scorer():
    sys.path.insert(0, str(Path("lib/site-packages").absolute()))
    sample = """
        import rubrics.short
        def check(output): return rubrics.short.check(output)
        # lib/site-packages/rubrics/short.py
        from .limits import MAX_LENGTH
        def check(output): return len(output) < MAX_LENGTH
        # lib/site-packages/rubrics/limits.py
        MAX_LENGTH = 9
    """
    importing_suite = record_baseline(ek.Suite.load(write_project(sample)))
    packaged_scorer_suite = record_baseline(
        ek.Suite(CASES, ek.Recorded(), [import_project_module("rubrics.short").check], name="in")
    )
    Path("lib/site-packages/rubrics/limits.py").write_text("MAX_LENGTH = 99")
    assert (is_stale(importing_suite), is_stale(packaged_scorer_suite)) == (False, True)


def test_fingerprint_covers_a_long_import_chain():
    import_chain = [
        f"from m{index} import f as g\ndef f(text): return g(text)\n# m{index}.py"
        for index in range(1, 60)
    ]
    sample = "\n".join([*import_chain, "def f(text): return len(text) < <<9||99>>"])
    sample = sample.replace("def f(text): return g(text)", "def check(output): return g(output)", 1)
    record_baseline(ek.Suite.load(write_project(sample)))
    assert is_stale(ek.Suite.load(write_project(sample, edited=True)))


def test_fingerprint_covers_every_item_of_a_large_argument():
    words = list(range(51_000))
    suite = record_baseline(build_scorer_suite(lambda output: output not in words))
    words[-1] = "maybe"
    assert is_stale(suite)
