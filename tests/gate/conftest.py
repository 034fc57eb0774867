from functools import partial

import pytest
from gate.git_project import GitProject


@pytest.fixture
def create_project(evalkit):
    """A factory that takes the arguments of `GitProject`, except `evalkit`."""
    return partial(GitProject, evalkit)
