"""Session fixtures: one JupyterLab server and one mock provider for all widget tests."""

import shutil

import pytest
from provider import FAKE_API_KEY, MockProvider
from widgets.jupyterlab_driver import start_jupyterlab


@pytest.fixture(scope="session")
def kernel_provider():
    """The mock provider that receives the model requests of JupyterLab's kernels."""
    with MockProvider() as provider:
        yield provider
        provider.shutdown()


@pytest.fixture(scope="session")
def lab_directory(tmp_path_factory, repository):
    """JupyterLab's root directory, which contains a copy of the example datasets."""
    directory = tmp_path_factory.mktemp("lab")
    shutil.copytree(repository / "datasets", directory / "datasets")
    return directory


@pytest.fixture(scope="session")
def jupyterlab(kernel_provider, lab_directory):
    with start_jupyterlab(
        lab_directory, ANTHROPIC_BASE_URL=kernel_provider.url, ANTHROPIC_API_KEY=FAKE_API_KEY
    ) as jupyterlab_server:
        yield jupyterlab_server
