import pytest

from support.operators import ROUTES


@pytest.fixture(params=ROUTES)
def route(request):
    """Turns an operator into a function that calls it on one route."""
    return ROUTES[request.param]
