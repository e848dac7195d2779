"""Newton's method with backtracking (Nocedal and Wright, Numerical Optimization, Algorithms 3.1 and 3.2).

x ← x − t H⁻¹∇f(x) on the pooled gradient and Hessian. t is the first of 1, 1/4, … that lowers f enough.
"""

from collections.abc import Callable
from dataclasses import InitVar, dataclass
from fractions import Fraction
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np

from fedkeel.errors import InputError
from fedkeel.exchange.reduce import MEAN
from fedkeel.methods.base import Clients, Method, Observed, finite_reply
from fedkeel.methods.site import Site
from fedkeel.values import check_number
from fedkeel.vector import Vector

MOST_PARAMETERS = 5000
MOST_CUTS = 30
SUFFICIENT_DECREASE = Fraction(1, 10_000)

Steer = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Reply(NamedTuple):
    loss: Annotated[Any, MEAN]
    gradient: Annotated[Vector, MEAN]
    hessian: Annotated[Any, MEAN]


class State(NamedTuple):
    model: Vector
    at_model: Reply
    """After a last step within the tolerance, this is the reply from just before it."""
    first_square: Any
    """The start's squared length: the only scale there is where the minimiser is zero."""


@dataclass(frozen=True)
class Newton(Method):
    """One exchange per step, each with a Hessian from every client. It needs no settings.

    Args:
        tolerance: a step that moves no coordinate by more than this is the last. It is taken without
            an exchange to check it, and leaves an error of about its square. By default the method
            goes on until rounding stops it.
        no_minimum: `no_minimum(x, step)` is asked after each step, and ends the run if it can show that
            the loss falls for ever. It is no setting: it stays at the server, and out of checkpoints.
        steer: `steer(x, gradient, hessian)` gives the step to try in place of Newton's own, for a loss whose
            shape is known. It stays at the server too.
    """

    tolerance: float = 0
    no_minimum: InitVar[Callable[[np.ndarray, np.ndarray], bool] | None] = None
    steer: InitVar[Steer | None] = None

    adaptive: ClassVar[bool] = True
    needs_every_client: ClassVar[bool] = True
    updates: ClassVar = ()

    def __post_init__(
        self, no_minimum: Callable[[np.ndarray, np.ndarray], bool] | None, steer: Steer | None
    ) -> None:
        vars(self).update(no_minimum=no_minimum, steer=steer)
        check_number("tolerance", self.tolerance, zero=True)

    def resolve(self, *, size: int, sampled: bool) -> Method:
        if size > MOST_PARAMETERS:
            raise InputError(
                f"Newton sends a Hessian: {size} parameters are over {MOST_PARAMETERS}; use Auto"
            )
        return super().resolve(size=size, sampled=sampled)

    def client(self, site: Site, memory: None, x: Vector) -> tuple[Reply, None]:
        return Reply(*site.loss_and_gradient(x), site.hessian(x)), None

    def start(self, clients: Clients, model: Vector) -> State:
        return State(model, clients.exchange(self.client, model), model.square())

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        after, observed = self._step(clients, state)
        if not observed.get("converged") and (test := vars(self).get("no_minimum")):
            observed["converged"] = test(state.model.flat(), (after.model - state.model).flat())
        return after, {"loss_before": state.at_model.loss, "loss": after.at_model.loss, **observed}

    def _step(self, clients: Clients, state: State) -> tuple[State, Observed]:
        x, (loss, gradient, hessian), first_square = state
        observed: Observed = {}
        rounding = 0 if hessian.dtype == object else 16 * np.finfo(hessian.dtype).eps
        if steer := vars(self).get("steer"):
            direction = x.like(steer(x.flat(), gradient.flat(), hessian))
        else:
            direction = -x.like(solve(hessian, gradient.flat()))
        slope, length = gradient.dot(direction), np.abs(direction.flat()).max()
        if direction.square() <= rounding**1.5 * (x.square() + rounding**2 * first_square):
            return state, observed | {"converged": True}
        if length <= self.tolerance:
            return state._replace(model=x + direction), {"loss": loss + slope / 2, "converged": True}

        for cuts in range(MOST_CUTS):
            observed["step_cuts"] = cuts
            if length / 4**cuts <= self.tolerance:
                break
            trial = x + direction / 4**cuts
            if (reply := finite_reply(clients, self.client, trial)) is None:
                continue
            if -slope <= rounding * abs(loss):
                # The loss can no longer tell the two apart. The Newton decrement can, however far a few
                # rows outweigh the rest.
                if not (flat := reply.gradient.flat()) @ solve(reply.hessian, flat) < -slope:
                    break
                # With no tolerance, the last step is one whose square is lost in rounding.
                last = not self.tolerance and direction.square() <= rounding**0.5 * x.square()
                return State(trial, reply, first_square), observed | {"converged": last}
            if reply.loss - loss <= SUFFICIENT_DECREASE * slope / 4**cuts:
                return State(trial, reply, first_square), observed
        return state, observed | {"converged": True}


def solve(hessian: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """H⁻¹g with curvatures taken by their size, so that it points uphill whatever their sign."""
    if hessian.dtype == object:
        return _eliminate(hessian, gradient)
    scale = np.sqrt(np.abs(np.diag(hessian)))
    scale[scale == 0] = 1
    values, vectors = np.linalg.eigh(hessian / np.outer(scale, scale))
    along = vectors.T @ (gradient / scale)
    noise = len(values) * np.finfo(hessian.dtype).eps * max(np.abs(values).max(), 1)
    # A flat direction gets a gradient step, which is none if the loss is level along it.
    return vectors @ (along / np.where(np.abs(values) > noise, np.abs(values), 1)) / scale


def _eliminate(hessian: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Gauss–Jordan elimination in fractions. A coordinate with no pivot stays zero."""
    system = np.column_stack([hessian, gradient])
    for k in range(len(system)):
        pivot = system[k] / system[k, k] if system[k, k] else 0 * system[k]
        system = system - np.outer(system[:, k], pivot)
        system[k] = pivot
    return system[:, -1]
