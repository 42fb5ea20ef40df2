"""How much of torch's inside an operator relies on."""

import enum


class Level(enum.IntEnum):
    PUBLIC = 0
    """It is a plain torch.library.custom_op, with `outputs` and `shapes`."""
    OWN_KERNELS = 1
    """It also has our kernels for autograd, and its `.out` overload."""
    DIRECT = 2
    """It also has the routes that skip the dispatcher."""
