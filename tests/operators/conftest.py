import pytest
import torch

from support.operators import ROUTES, through_dispatcher


@pytest.fixture(params=ROUTES)
def route(request):
    """Turns an operator into a function that calls it on one route."""
    return ROUTES[request.param]


@pytest.fixture(params=["gradient", "registered", "aot_eager"])
def run(request):
    """Calls `function(operator, *args)` in one way."""

    def run(function, operator, *args):
        if request.param in ("gradient", "registered"):
            is_registered = request.param == "registered"
            return function(through_dispatcher(operator) if is_registered else operator, *args)
        return torch.compile(function, backend=request.param, fullgraph=True)(operator, *args)

    run.is_compiled = request.param not in ("gradient", "registered")
    return run
