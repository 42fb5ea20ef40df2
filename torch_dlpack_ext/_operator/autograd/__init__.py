"""How a call is recorded for autograd."""
