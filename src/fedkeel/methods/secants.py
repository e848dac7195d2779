"""Secant estimates of L and δ, from how the clients' gradients differ between two server models."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from fedkeel.exchange.reduce import MEAN
from fedkeel.exchange.task import Task
from fedkeel.methods.base import Clients, Method, Observed
from fedkeel.methods.site import Site
from fedkeel.methods.wrapper import Wrapper
from fedkeel.vector import Scalar, Tree, Vector, maximum, quotient, ratio, scalar_for, sqrt

POWER = 4
MOST_RELATIVE_SQUARE = 1e4  # so that a weight stays within float32


class Squares(NamedTuple):
    """A client's squared change of gradient s, in terms whose means show the largest s. Sums carry them."""

    plain: Scalar
    weight: Scalar
    weighted: Scalar

    @classmethod
    def of(cls, change: Vector, unit: Scalar) -> "Squares":
        """`unit` is a usual s, the same at every client, that keeps the powers within range."""
        square = change.square()
        weight = quotient(square, maximum(scalar_for(square, unit), square / MOST_RELATIVE_SQUARE)) ** POWER
        return cls(square, weight, weight * square)

    @property
    def largest(self) -> Scalar:
        """From the means, Lehmer's Σ p s⁵ / Σ p s⁴. It is at most the largest s, and near it."""
        return maximum(quotient(self.weighted, self.weight), self.plain)


def usual_square(move: Vector, step: Scalar | None) -> Scalar:
    """A gradient's squared change over `move` if ηL is 1; without a step, if L is."""
    return move.square() if step is None else quotient(move.square(), step**2)


def secants(method: Method, move: Vector, change: Vector, squares: Squares) -> Observed:
    """What was observed along `move`: lower bounds on the true L and δ, never upper ones.

    `change` is the mean change of the clients' gradients, and `squares` the mean of theirs.
    """
    length = move.norm()
    smoothness = ratio(sqrt(squares.largest), length)
    dissimilarity = ratio(sqrt(squares.plain - change.square()), length)
    observed = {"smoothness": smoothness, "dissimilarity": dissimilarity}
    if (work := method.local_work) and (step := work.fixed_step) is not None:
        observed["eta_L"] = step * smoothness
        if work.local_epochs is None:
            local_steps = 1 if work.local_steps is None else work.local_steps
            observed["K_eta_delta"] = local_steps * step * dissimilarity
    return observed


class Reply(NamedTuple):
    change: Annotated[Vector, MEAN]
    squares: Annotated[Squares, MEAN]


@dataclass(frozen=True)
class Probe(Task):
    def client(self, site: Site, memory: Tree, before: Vector, after: Vector) -> tuple[Reply, Tree]:
        change = site.gradient(after) - site.gradient(before)
        return Reply(change, Squares.of(change, usual_square(after - before, None))), memory


@dataclass(frozen=True)
class WithSecants(Wrapper):
    """Any method, followed in each round by an exchange that measures the secants along the server's move."""

    @property
    def scannable(self) -> bool:  # type: ignore[override]
        return self.method.scannable

    def start(self, clients: Clients, model: Vector) -> Any:
        return self.method.start(clients, model)

    def round(self, clients: Clients, state: Any) -> tuple[Any, Observed]:
        after, observed = self.method.round(clients, state)
        if "smoothness" in observed:  # the method had the gradients already
            return after, observed
        reply = clients.exchange(Probe().client, state.model, after.model)
        return after, observed | secants(self.method, after.model - state.model, *reply)
