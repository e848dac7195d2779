"""The centralised baselines: one step on the clients' mean gradient."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

from fedkeel.exchange.reduce import MEAN
from fedkeel.methods.base import Clients, Method, Observed, State
from fedkeel.methods.site import Site
from fedkeel.values import check_count, check_number
from fedkeel.vector import Vector


class Reply(NamedTuple):
    gradient: Annotated[Vector, MEAN]


@dataclass(frozen=True, kw_only=True)
class GradientDescent(Method):
    """x ← x − step · ∇f(x), as on the pooled rows."""

    step: float
    batch_size: int | None = None

    updates: ClassVar = ("gradient",)

    def __post_init__(self) -> None:
        check_number("step", self.step)
        check_count("batch_size", self.batch_size, optional=True)

    def client(self, site: Site, memory: None, x: Vector) -> tuple[Reply, None]:
        return Reply(site.gradient(x, self.batch_size)), None

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        reply = clients.exchange(self.client, state.model)
        return State(state.model - self.step * reply.gradient), {}


@dataclass(frozen=True, kw_only=True)
class MinibatchSGD(GradientDescent):
    """Gradient descent on `batch_size` rows of each client."""

    batch_size: int | None = 32
