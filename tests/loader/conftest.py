import pytest

from support.installation import Environment, Installation


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path)


@pytest.fixture
def fresh(installation):
    return Environment(installation)
