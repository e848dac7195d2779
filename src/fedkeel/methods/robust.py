"""The coordinate-wise median and trimmed mean of the clients' changes (Yin et al., 2018).

Every client has one vote, since a weight is a claim that a faulty client could make too.
"""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import jax
import numpy as np

from fedkeel.exchange.reduce import EACH
from fedkeel.methods.base import Clients, Observed
from fedkeel.methods.fedavg import State
from fedkeel.methods.local import LocalMethod
from fedkeel.methods.site import Site
from fedkeel.values import check_number
from fedkeel.vector import Array, Scalar, Tree, Vector, namespace


class Vote(NamedTuple):
    change: Annotated[Vector, EACH]
    buffers: Annotated[Tree, EACH] = None


@dataclass(frozen=True, kw_only=True)
class FedMedian(LocalMethod):
    """FedAvg with each value's median in place of its mean. The server needs every site's own change."""

    robust: ClassVar[bool] = True
    rational: ClassVar[bool] = False
    scannable: ClassVar[bool] = False
    updates: ClassVar = ("change",)

    def start(self, clients: Clients, model: Vector) -> State:
        return State(model, self.start_server(model))

    def client(self, site: Site, memory: None, x: Vector, step: Scalar) -> tuple[Vote, None]:
        change = self.descend(site, x, step).end - x
        buffers, site.new_buffers = site.new_buffers, None  # which the engine would average
        return Vote(change, buffers), None

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        votes = clients.exchange(self.client, state.model, self.scheduled_step(clients))
        if votes.buffers is not None:
            clients.buffers = jax.tree.map(lambda v: np.asarray(self.middle(v), v.dtype), votes.buffers)
        return State(*self.move_server(state.model, votes.change.map(self.middle), state.optimizer)), {}

    def middle(self, values: Array) -> Array:
        """The mean of what is left once the extremes are cut. NaN sorts last, so it is cut first."""
        cut = self.cut(len(values))
        return namespace(values).sort(values, axis=0)[cut : len(values) - cut].mean(axis=0)

    def cut(self, count: int) -> int:
        return (count - 1) // 2


@dataclass(frozen=True, kw_only=True)
class FedTrimmedMean(FedMedian):
    """FedAvg without each value's extremes. The server needs every site's own change.

    Args:
        trim: the share of the clients that is cut at each end, rounded up.
    """

    trim: float = 0.1

    def cut(self, count: int) -> int:
        return min(math.ceil(self.trim * count - 1e-9), super().cut(count))

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("trim", self.trim, zero=True, below=0.5)
