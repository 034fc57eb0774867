"""Tests that build the package, install it in an empty virtual environment and run it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

UV = (sys.executable, "-m", "uv", "--quiet")


def run_command(*command):
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def source_tree(repository, tmp_path):
    """A copy of the working tree, with cache directories that must not be packaged."""
    source_directory = tmp_path / "source"
    for name in ("evalkit", "datasets", "notebooks"):
        shutil.copytree(repository / name, source_directory / name)
        for cache_directory in (".evalkit", ".ipynb_checkpoints", "__pycache__"):
            (source_directory / name / cache_directory).mkdir(exist_ok=True)
            (source_directory / name / cache_directory / "litter.txt").touch()
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(repository / name, source_directory)
    return source_directory


def build_wheel(source_tree):
    run_command(*UV, "build", source_tree, "--out-dir", "dist")  # Builds an sdist, then the wheel.
    (wheel_path,) = Path("dist").glob("*.whl")
    with zipfile.ZipFile(wheel_path) as archive:
        names = archive.namelist()
    assert {name.split("/")[0].split("_")[0] for name in names} == {"evalkit"}
    assert not [name for name in names if "litter" in name or name.endswith(".pyc")]
    return wheel_path


def create_git_url(source_tree):
    identity_options = ("-c", "user.name=test", "-c", "user.email=test@example.test")
    git_command = ("git", "-C", source_tree, *identity_options)
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run_command(*git_command, *command)
    return f"git+{source_tree.as_uri()}"


@pytest.mark.parametrize("build_package", [build_wheel, create_git_url])
def test_starter_suite_passes_its_check_after_a_clean_install(
    source_tree, repository, build_package
):
    run_command(*UV, "venv", "--python", sys.executable, "empty")
    constraints_path = repository / "constraints.txt"
    package = build_package(source_tree)
    run_command(*UV, "pip", "install", "--python", "empty", "-c", constraints_path, package)
    shutil.rmtree(source_tree, ignore_errors=True)
    executable = Path("empty", "Scripts" if os.name == "nt" else "bin", "evalkit").absolute()
    run_command(executable, "init", "x")
    run_command(executable, "check", "x", "--report", "out")
    (report,) = Path("out").glob("*.html")
    assert "support-triage" in report.read_text(encoding="utf-8")
    assert len(list(Path("x/notebooks").iterdir())) == len(
        list(repository.glob("notebooks/*.ipynb"))
    )


def resolve_versions(*requirements):
    """Return the resolved version of each package in `requirements`, without installing."""
    command = [*UV, "pip", "compile", "--python", sys.executable, "--no-annotate", "-o", "all.txt"]
    Path("all.txt").unlink(missing_ok=True)
    run_command(*command, *requirements)
    return dict(re.findall(r"^(\S+)==(\S+)", Path("all.txt").read_text(), re.MULTILINE))


def test_dependencies_do_not_downgrade_the_libraries_of_the_app_under_test(repository):
    names = ["transformers", "sentence-transformers", "litellm"]
    Path("app.in").write_text("\n".join(names))
    app_versions = resolve_versions("app.in")
    combined_versions = resolve_versions(
        "app.in", repository / "pyproject.toml", "--extra", "openai"
    )
    assert [combined_versions[name] for name in names] == [app_versions[name] for name in names]


def test_dependencies_are_compatible_with_colab_pins(repository):
    constraints_path = Path(
        os.environ.get("EVALKIT_COLAB_PINS", repository.parent / "shared/colab-pins.txt")
    )
    if not constraints_path.is_file():
        pytest.skip("point EVALKIT_COLAB_PINS at the output of `pip freeze` on Colab")
    versions = resolve_versions(
        repository / "pyproject.toml", "--extra", "openai", "-c", constraints_path
    )
    assert f"pandas=={versions['pandas']}" in constraints_path.read_text().split()
