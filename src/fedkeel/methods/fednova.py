"""FedNova (Wang et al., 2020): x ← x + τ Σ p_i (y_i − x)/a_i, so that more local steps give no more say.

a_i is the sum of the factors that client i's K gradients have in y_i − x, and τ = Σ p_i a_i.

    plain steps      a_i = K
    momentum ρ       a_i = (K − ρ(1 − ρ^K)/(1 − ρ))/(1 − ρ)
    proximal term μ  a_i = (1 − (1 − ημ)^K)/(ημ), while τ = Σ p_i K
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

from fedkeel.errors import InputError
from fedkeel.exchange.reduce import MEAN
from fedkeel.methods.base import Clients, Observed
from fedkeel.methods.fedavg import State
from fedkeel.methods.local import LocalMethod, spread
from fedkeel.methods.site import Site
from fedkeel.values import check_number
from fedkeel.vector import Scalar, Vector, where


class Reply(NamedTuple):
    change_per_step: Annotated[Vector, MEAN]
    square: Annotated[Scalar, MEAN]
    effective_steps: Annotated[Scalar, MEAN]


@dataclass(frozen=True, kw_only=True)
class FedNova(LocalMethod):
    """FedAvg with each change divided by the work behind it. That matters with `local_epochs`.

    Args:
        mu: the weight of a proximal term, as in FedProx.
    """

    mu: float | None = None

    updates: ClassVar = ("change_per_step",)

    def start(self, clients: Clients, model: Vector) -> State:
        return State(model, self.start_server(model))

    def client(self, site: Site, memory: None, x: Vector, step: Scalar) -> tuple[Reply, None]:
        path = self.descend(site, x, step, prox=self.mu)
        work = steps = path.steps  # a_i, and the client's part of τ
        if self.momentum is not None:
            rho = self.momentum
            work = steps = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
        elif self.mu is not None:
            eta: Scalar = self.step if step is None else step
            pull = self.mu * eta
            work = where(pull > 0, (1 - (1 - pull) ** steps) / where(pull > 0, pull, 1), steps)
        change = (path.end - x) / work
        square = change.square()
        return Reply(change, square, steps + 0 * square), None  # a mean needs the model's type of number

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        reply = clients.exchange(self.client, state.model, self.scheduled_step(clients))
        steps = reply.effective_steps
        change = steps * reply.change_per_step
        model, optimizer = self.move_server(state.model, change, state.optimizer)
        return State(model, optimizer), spread(change, steps**2 * reply.square)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.local_optimizer not in (None, "sgd"):
            raise InputError(
                f"FedNova cannot weigh the steps of {self.local_optimizer}, whose factors depend on the "
                "gradients; use fk.FedAvg with it"
            )
        if self.mu is not None:
            check_number("mu", self.mu, zero=True)
            if self.momentum is not None:
                raise InputError(
                    "FedNova has a rule for momentum and one for mu, but none for both; give one"
                )
