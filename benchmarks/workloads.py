"""One step of two real libraries with operators of their own, as their users write it.

They need the environment of `make neighbours`.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch

from .llama import small_llama


@dataclasses.dataclass(frozen=True)
class Workload:
    namespaces: tuple[str, ...]
    step: Callable[[], Any]
    core: Callable[..., Any]
    """A part of the step that torch.compile can take, with `arguments`."""
    arguments: tuple[Any, ...]
    floor: float
    """The least speed-up from `accelerate` that the benchmark passes."""


def quantized(model: Any, kind: str) -> Any:
    import bitsandbytes

    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # int8 warns of a cast in each call
    for module in [*model.model.layers.modules()]:
        for name, child in module.named_children():
            if type(child) is not torch.nn.Linear:
                continue
            sizes = child.in_features, child.out_features
            if kind == "int8":
                layer = bitsandbytes.nn.Linear8bitLt(*sizes, bias=False, has_fp16_weights=False)
            else:
                layer = bitsandbytes.nn.Linear4bit(*sizes, bias=False, quant_type=kind)
            layer.load_state_dict(child.state_dict())
            setattr(module, name, layer.to("cpu"))
    return model.eval().requires_grad_(False)


def decoding(kind: str, floor: float) -> Workload:
    """One token after a prompt of eight, with "int8" or "nf4" weights."""
    model, prompt = quantized(small_llama(layers=3, hidden=64), kind), torch.arange(8)[None]
    with torch.no_grad():
        cache = model(prompt).past_key_values

    @torch.no_grad()
    def step() -> Any:
        logits = model(prompt[:, :1], past_key_values=cache).logits
        cache.crop(-1)
        return logits

    return Workload(
        ("bitsandbytes",), step, model.model.layers[0].mlp, (torch.ones(1, 1, 64),), floor
    )


def molecules() -> Workload:
    """The neighbour list and the Coulomb forces of 512 ions on a shaken lattice."""
    from nvalchemiops.torch.interactions.electrostatics import coulomb_energy_forces
    from nvalchemiops.torch.neighbors import neighbor_list

    torch.manual_seed(0)
    sites = torch.cartesian_prod(*[torch.arange(8.0)] * 3).double()
    positions, charges = sites * 3 + torch.rand_like(sites) * 0.3, 1 - sites.sum(1) % 2 * 2
    cell, periodic = torch.eye(3).double()[None] * 24, torch.ones(1, 3, dtype=torch.bool)

    def find(positions: torch.Tensor) -> Any:
        return neighbor_list(positions, 3.5, cell, periodic, method="cell_list", max_neighbors=16)

    def forces(positions: torch.Tensor, neighbours: torch.Tensor, shifts: torch.Tensor) -> Any:
        return coulomb_energy_forces(
            positions, charges, cell, 3.5, neighbor_matrix=neighbours, neighbor_matrix_shifts=shifts
        )

    def step() -> Any:
        neighbours, _, shifts = find(positions)
        return forces(positions, neighbours, shifts)

    neighbours, _, shifts = find(positions)
    return Workload(("nvalchemiops",), step, forces, (positions, neighbours, shifts), floor=1.25)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "a Llama's decode step with bitsandbytes int8": lambda: decoding("int8", floor=1.1),
    "the same with NF4": lambda: decoding("nf4", floor=1.03),
    "nvalchemi's neighbour list and forces": molecules,
}
