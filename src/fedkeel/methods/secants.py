"""Secant estimates of L and δ, from how the clients' gradients differ between two server models."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from fedkeel.exchange.reduce import MAX, MEAN
from fedkeel.exchange.task import Task
from fedkeel.methods.base import Clients, Method, Observed
from fedkeel.methods.local_work import LocalWork
from fedkeel.methods.site import Site
from fedkeel.vector import Vector, ratio, sqrt


def secants(method: Method, move: Vector, change: Vector, mean_square: Any, largest_square: Any) -> Observed:
    """What was observed along `move`: lower bounds on the true L and δ, never upper ones.

    `change` is the mean change of the clients' gradients; the squares are of each client's own change.
    """
    length = move.norm()
    smoothness = ratio(sqrt(largest_square), length)
    dissimilarity = ratio(sqrt(mean_square - change.square()), length)
    observed = {"smoothness": smoothness, "dissimilarity": dissimilarity}
    if (work := method.local_work) and (step := work.fixed_step) is not None:
        observed["eta_L"] = step * smoothness
        if work.local_epochs is None:
            local_steps = 1 if work.local_steps is None else work.local_steps
            observed["K_eta_delta"] = local_steps * step * dissimilarity
    return observed


class Reply(NamedTuple):
    change: Annotated[Vector, MEAN]
    mean_square: Annotated[Any, MEAN]
    largest_square: Annotated[Any, MAX]


@dataclass(frozen=True)
class Probe(Task):
    def client(self, site: Site, memory: Any, before: Vector, after: Vector) -> tuple[Reply, Any]:
        change = site.gradient(after) - site.gradient(before)
        return Reply(change, change.square(), change.square()), memory


@dataclass(frozen=True)
class WithSecants(Method):
    """Any method, followed in each round by an exchange that measures the secants along the server's move."""

    method: Method

    @property
    def adaptive(self) -> bool:  # type: ignore[override]
        return self.method.adaptive

    @property
    def unwrapped(self) -> Method:
        return self.method

    @property
    def local_work(self) -> LocalWork | None:
        return self.method.local_work

    def memory(self, model: Vector) -> Any:
        return self.method.memory(model)

    def start(self, clients: Clients, model: Vector) -> Any:
        return self.method.start(clients, model)

    def round(self, clients: Clients, state: Any) -> tuple[Any, Observed]:
        after, observed = self.method.round(clients, state)
        if "smoothness" in observed:  # the method had the gradients already
            return after, observed
        reply = clients.exchange(Probe().client, state.model, after.model)
        return after, observed | secants(self.method, after.model - state.model, *reply)
