"""FedAvg (McMahan et al., 2017, Algorithm 1) and FedProx (Li et al., 2020, Algorithm 2).

K times, y ← y − η∇f_i(y), from y = x; then x ← x + mean(y_i − x). FedProx adds μ(y − x) to each gradient.
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from fedkeel.exchange.reduce import MEAN
from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods.base import Clients, Observed
from fedkeel.methods.local import LocalMethod, spread
from fedkeel.methods.site import Path, Site
from fedkeel.values import check_number
from fedkeel.vector import Scalar, Tree, Vector


class Reply(NamedTuple):
    change: Annotated[Vector, MEAN]
    square: Annotated[Scalar, MEAN]


@saved_as("fedavg.State")
class State(NamedTuple):
    model: Vector
    optimizer: Tree


@dataclass(frozen=True, kw_only=True)
class FedAvg(LocalMethod):
    """Each client descends its own loss from the server's model, and the server takes their mean."""

    updates: ClassVar = ("change",)

    def start(self, clients: Clients, model: Vector) -> State:
        return State(model, self.start_server(model))

    def client(self, site: Site, memory: None, x: Vector, step: Scalar) -> tuple[Reply, None]:
        change = self.descend(site, x, step).end - x
        return Reply(change, change.square()), None

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        reply = clients.exchange(self.client, state.model, self.scheduled_step(clients))
        model, optimizer = self.move_server(state.model, reply.change, state.optimizer)
        return State(model, optimizer), spread(reply.change, reply.square)


@dataclass(frozen=True, kw_only=True)
class FedProx(FedAvg):
    """FedAvg on the local loss plus (mu/2)‖y − x‖², with x the round's server model."""

    mu: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("mu", self.mu, zero=True)

    def descend(self, site: Site, x: Vector, scheduled_step: Scalar = None, **more: Any) -> Path:
        return super().descend(site, x, scheduled_step, prox=self.mu, **more)
