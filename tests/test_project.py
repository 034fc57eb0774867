"""The docs run, the generated pages are current, and the public names are what they should be."""

import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import evalkit as ek

REPOSITORY = Path(__file__).parent.parent
PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted((REPOSITORY / "docs").glob("*.md"))]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(examples_in, PAGES)], ids=lambda page: page.name)
def test_the_examples_run_without_an_errored_trial(page, examples):
    Path("example.py").write_text("\n".join(examples_in(page)), encoding="utf-8")
    runpy.run_path("example.py")
    assert not ek.list_runs().errors.any()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)", page.read_text("utf-8"))
    for file, anchor in links:
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], file


def test_the_generated_reference_is_current():
    pages = runpy.run_path(str(REPOSITORY / "scripts" / "generate_reference.py"))[
        "generate_pages"
    ]()
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert not stale, "run scripts/generate_reference.py"


def test_public_names_resolve_have_docstrings_and_shadow_no_module():
    public_objects = {name: getattr(ek, name) for name in ek.__all__}
    assert [name for name, value in public_objects.items() if not value.__doc__] == []
    modules = {module.name for module in pkgutil.iter_modules(ek.__path__)}
    assert [
        name for name in modules & public_objects.keys() if callable(public_objects[name])
    ] == []
