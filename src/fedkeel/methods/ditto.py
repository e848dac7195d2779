"""Ditto (Li et al., 2021, Algorithm 2).

Beside FedAvg, each client keeps a model v_i of its own, and takes its local steps from it on
f_i(v) + (μ/2)‖v − x‖², with x the round's server model.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods.base import OwnModel
from fedkeel.methods.fedavg import FedAvg, Reply
from fedkeel.methods.site import Site
from fedkeel.values import check_number
from fedkeel.vector import Scalar, Tree, Vector, where


@saved_as("ditto.Memory")
class Memory(NamedTuple):
    began: Scalar
    """1 once the client has taken part. Until then its model is the server's."""
    model: Vector
    buffers: Tree


@dataclass(frozen=True, kw_only=True)
class Ditto(FedAvg):
    """FedAvg, and for each client a model of its own that is pulled towards the server's and never sent.

    Args:
        mu: the strength of that pull, the paper's λ. At 0 each client trains alone.
    """

    mu: float = 0.1

    personal: ClassVar[bool] = True
    scannable: ClassVar[bool] = False
    local_names: ClassVar = {"mu": None}  # the server's model meets no proximal term

    def memory(self, model: Vector) -> Memory:
        return Memory(np.int32(0), model, None)

    def own_model(self, memory: Memory, common: OwnModel) -> OwnModel:
        buffers = common.buffers if memory.buffers is None else memory.buffers
        return OwnModel(where(memory.began > 0, memory.model, common.params), buffers)

    def client(self, site: Site, memory: Memory, x: Vector, step: Scalar) -> tuple[Reply, Memory]:  # type: ignore[override]
        buffers = site.buffers
        own, site.buffers = self.own_model(memory, OwnModel(x, buffers))
        own = self.descend(site, own, step, prox=self.mu, anchor=x).end
        memory, site.buffers = Memory(np.int32(1), own, site.buffers), buffers
        return super().client(site, None, x, step)[0], memory

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("mu", self.mu, zero=True)
