import pytest

from support.installation import Installation


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path)
