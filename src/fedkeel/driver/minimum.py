"""Checking that a method which can improve no further has stopped at a minimum.

It may also have stopped on a plateau, or short of the minimum where the columns' scales differ by more than
its arithmetic can span. The checks are evaluations, as the history's loss is, and take no round.
"""

import bisect
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedkeel.driver.stopping import is_built_in, is_quadratic
from fedkeel.engines.engine import Engine
from fedkeel.engines.evaluation import Evaluation
from fedkeel.errors import NonFiniteReply
from fedkeel.exchange.task import ClientFunction
from fedkeel.methods import newton
from fedkeel.methods.lbfgs import LBFGS
from fedkeel.methods.newton import Newton
from fedkeel.methods.rounding import loss_change, rounding_of
from fedkeel.vector import Vector, is_finite

MOST_FOR_NEWTON = 256  # parameters; up to here a Hessian costs no more than some dozens of gradients
MOST_ROUNDS = 200
ONE_SIDED = 100  # the rise in one direction, over that in the other and over rounding
EDGE_BITS = 20
SHORT = 1e-10  # the share of the loss that one Newton step could still gain


def check_minimum(engine: Engine, start: Vector, model: Vector) -> str | None:
    """Why `model`, at which the engine's method has stopped, is not the pooled answer; None if it is."""
    method = engine.method.unwrapped
    if not (is_built_in(method) and rounding_of(model)):  # a user's method has its own idea of the end
        return None
    if _on_plateau(engine, model):
        return (
            "the model lies on a plateau, where coefficients can grow without raising the loss. So the loss "
            "has no finite minimiser, as when an outcome is separated, or no single one. Add a penalty"
        )
    if _suits_newton(engine) and not isinstance(method, Newton) and _is_short(engine, start, model):
        return (
            "the method is stuck short of the minimiser, as the curvatures differ too widely. "
            "Centre and scale the columns, or use fk.Newton()"
        )
    return None


def _suits_newton(engine: Engine) -> bool:
    problem = engine.problem
    # A real site is asked for no Hessian that the method did not need.
    return problem.simulated and problem.has_closed_form_hessian and problem.start.size <= MOST_FOR_NEWTON


def _is_short(engine: Engine, start: Vector, model: Vector) -> bool:
    """Whether Newton's step, which no scale of the columns affects, promises more than rounding."""
    loss, gradient, hessian = engine.evaluate(Newton().client, model)
    if not is_finite(hessian):
        return False
    promise = gradient.flat() @ newton.solve(hessian, gradient.flat()) / 2
    sizes = sum(abs(x @ hessian @ x) for x in (start.flat(), model.flat()))  # for a loss that ends at zero
    return promise > SHORT * abs(loss) + rounding_of(model) * (1 + sizes)


def _on_plateau(engine: Engine, model: Vector) -> bool:
    """Stretch the model, and minimise the loss again. A minimiser draws it back.

    On a plateau it stays displaced, along a line on which the loss rises in one direction only. With
    collinear columns it stays displaced too, but there the loss rises in neither.
    """
    objective, rounding = engine.problem.objective, rounding_of(model)
    if is_quadratic(objective) or np.all(getattr(objective, "l2", 0) > 0):
        return False
    client = Evaluation(with_gradient=True).client
    end = engine.evaluate(client, model)

    def rise(move: Vector) -> float:
        if not is_finite(seen := engine.evaluate(client, model + move)):
            return math.inf
        return float(loss_change(end.loss, seen.loss, move.dot(end.gradient + seen.gradient) / 2, rounding))

    # The stretch is slight, so that the way back stays on a plateau. What is left of it is then magnified.
    stretch, magnified = rounding ** (1 / 6) * model, rounding ** (-1 / 4)  # in float64, 0.25% and 8,000
    unseen = rounding * (abs(end.loss) + abs(rise(stretch)))
    if not unseen < math.inf:
        return False
    one_sided = False
    for settled in _descent(engine, model + stretch):
        if (left := rise(settled - model)) <= unseen:
            line = magnified * (settled - model)
            (lower, _), (higher, back) = sorted((rise(side * line), side) for side in (1, -1))
            one_sided = higher > ONE_SIDED * max(lower, unseen * magnified**2)
            # The gradients may yet draw back a coefficient that is too slight to show in the loss.
            if not one_sided or left <= 0:
                break
    if not one_sided or engine.problem.has_closed_form_hessian:
        return one_sided
    floor, factor = ONE_SIDED * max(lower, unseen, rounding * min(higher, 1)), rounding ** (-1 / 6)
    return not (higher > floor * factor**2 and _has_edge(lambda at: rise(at * back * line), floor, factor))


def _has_edge(rise: Callable[[float], float], floor: float, factor: float) -> bool:
    """Whether a loss leaves its flat side at an edge, as a hinge does, so that the minimum is attained.

    An exponential tail takes equal distances to climb equal factors. From an edge, the first is far shorter.
    """
    shares = range(2**EDGE_BITS)
    low, middle, high = (
        bisect.bisect(shares, floor * factor**power, key=lambda share: rise(share / len(shares)))
        for power in range(3)
    )
    return middle - low <= (high - middle) / 2


def _descent(engine: Engine, start: Vector) -> Iterator[Vector]:
    """`start`, and the models by which a solver descends from it."""
    yield start
    method = Newton() if _suits_newton(engine) else LBFGS()
    clients: Any = _FromOutside(engine)
    try:
        state: Any = method.start(clients, start)
    except NonFiniteReply:
        return
    for _ in range(MOST_ROUNDS):
        state, observed = method.round(clients, state)
        yield state.model
        if observed.get("converged"):
            return


class _FromOutside:
    """Clients whose exchanges are evaluations, which leave no trace on a run."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def exchange(self, client: ClientFunction, *message: Any) -> Any:
        if not is_finite(reply := self.engine.evaluate(client, *message)):
            raise NonFiniteReply("unknown")
        return reply

    def discard(self) -> None:
        pass
