"""SCAFFOLD whose clients stop when the control is stale, and whose server keeps only a lower loss.

docs/trigger.md proves the rate of this rule.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from fedkeel.errors import InputError, NonFiniteReply
from fedkeel.exchange import MAX, MEAN
from fedkeel.methods.base import Clients, Method, Observed
from fedkeel.methods.guard import loss_change, rounding_of
from fedkeel.methods.local import spread
from fedkeel.methods.secants import secants
from fedkeel.methods.site import Site
from fedkeel.values import check_count, check_number
from fedkeel.vector import Vector, sqrt, where

Moves = tuple[tuple[Vector, Vector], ...]
"""The last accepted moves, newest first, each with the gradient's change over it; zero at first."""

FAIR_STEP = 0.1  # ηL
LENGTHENING = 1.9  # under 2, so that one halving undoes it
NEARBY = 100  # in moves that rounding loses


class Control(NamedTuple):
    """What a client remembers: the last good model p, and its own gradient c_i there."""

    point: Vector
    gradient: Vector


class Walk(NamedTuple):
    model: Vector
    steps: Any
    fresh: Any


class Reply(NamedTuple):
    loss: Annotated[Any, MEAN]
    gradient: Annotated[Vector, MEAN]
    change: Annotated[Vector, MEAN]
    square: Annotated[Any, MEAN]
    mean_square: Annotated[Any, MEAN]  # of the control's change, for the secants
    largest_square: Annotated[Any, MAX]
    steps: Annotated[Any, MEAN]
    most_steps: Annotated[Any, MAX]


class State(NamedTuple):
    model: Vector
    """The last good model, which is also the control point."""
    loss: Any
    gradient: Vector
    trial: Vector
    plain: bool
    """Whether the trial is one gradient step from the model."""
    step: Any
    threshold: Any
    dissimilarity: float
    """δ̂; NaN until two controls have been seen."""
    moves: Moves
    start_norm: float
    halved: bool = False
    """Whether η has been found too long, with no move to speak of since."""


@dataclass(frozen=True, kw_only=True)
class TriggeredScaffold(Method):
    """SCAFFOLD with lagged controls and no K to tune. The loss of the server's model never rises.

    A client at y goes on while δ̂‖y − p‖ ≤ θ‖d‖, where p is the control point, d the corrected direction
    and δ̂ a secant estimate of the dissimilarity. With `local_steps=1` it is gradient descent.

    Args:
        step: the local step η; 1/L is a good one. It is halved if a plain gradient step fails.
        local_steps: the cap on a client's steps in a round.
        threshold: the largest θ. A rejected round halves θ, and accepted ones bring it back.
        secants: how many past moves the server uses to correct the clients' mean change; 0 for none.
    """

    step: float
    local_steps: int = 256
    threshold: float = 2
    secants: int = 3

    adaptive: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_number("step", self.step)
        check_count("local_steps", self.local_steps)
        check_number("threshold", self.threshold)
        check_count("secants", self.secants, least=0)

    def traced_counts(self) -> tuple[str, ...]:
        return ("local_steps",)

    def resolve(self, *, size: int, sampled: bool) -> Method:
        if sampled:
            raise InputError("TriggeredScaffold's guard needs the pooled loss, so every client in each round")
        return self

    def memory(self, model: Vector) -> Control:
        return Control(model.zeros(), model.zeros())

    def client(
        self, site: Site, own: Control, x: Vector, shared: Vector, step: Any, staleness: Any
    ) -> tuple[Reply, Control]:
        """`staleness` is (δ̂/θ)², or negative for a single step."""
        loss, gradient = site.loss_and_gradient(x)
        offset = shared - own.gradient

        def go_on(at: Walk) -> Any:
            return at.fresh & (at.steps < self.local_steps)

        def advance(at: Walk) -> Walk:
            direction = site.gradient(at.model) + offset
            fresh = staleness * (at.model - own.point).square() < direction.square()
            return Walk(where(fresh, at.model - step * direction, at.model), at.steps + 1 * fresh, fresh)

        first = x - step * (gradient + offset)
        y, steps, _ = site.loop(go_on, advance, Walk(first, 1, staleness >= 0))
        # A walk that overflowed says nothing against x, which must be judged by its own loss.
        change = where((y - x).square() < math.inf, y - x, x.zeros())
        square = (gradient - own.gradient).square()
        reply = Reply(loss, gradient, change, change.square(), square, square, steps * 1.0, steps)
        return reply, Control(x, gradient)

    def start(self, clients: Clients, model: Vector) -> State:
        reply = clients.exchange(self.client, model, model.zeros(), self.step, -1.0)
        trial, moves = model - self.step * reply.gradient, ((model.zeros(), model.zeros()),) * self.secants
        state = State(
            model,
            reply.loss,
            reply.gradient,
            trial,
            True,
            self.step,
            self.threshold,
            math.nan,
            moves,
            model.norm(),
        )
        return _lengthened(state)

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        rounding = rounding_of(state.model)
        reply = self._judge(clients, state, rounding)
        observed = {"step": state.step, "threshold": state.threshold, "rejected": reply is None}
        if reply is None:
            state = _retreat(state)
        else:
            observed |= self._observe(state, reply)
            state = self._advance(state, reply, observed["dissimilarity"])
        # A step that is lost in rounding marks the minimiser only if η is known not to be far too short.
        if not (state.halved or observed.get("eta_L", 0) >= FAIR_STEP):
            state = _lengthened(state)
        return state, observed | {"converged": (state.step * state.gradient).square() <= _least(state) ** 2}

    def _judge(self, clients: Clients, state: State, rounding: float) -> Reply | None:
        """The reply at the trial if f(trial) ≤ f(p) − (η/4)‖∇f(p)‖², and otherwise None."""
        known = state.dissimilarity < math.inf
        staleness = (state.dissimilarity / state.threshold) ** 2 if known else -1.0
        try:
            reply = clients.exchange(self.client, state.trial, state.gradient, state.step, staleness)
        except NonFiniteReply:
            return None
        mean_slope = (state.trial - state.model).dot(state.gradient + reply.gradient) / 2
        if (
            loss_change(state.loss, reply.loss, mean_slope, rounding)
            <= -state.step * state.gradient.square() / 4
        ):
            return reply
        clients.discard()
        return None

    def _advance(self, state: State, reply: Reply, dissimilarity: float) -> State:
        x, gradient = state.trial, reply.gradient
        moves = ((x - state.model, gradient - state.gradient), *state.moves)[: self.secants]
        plain = bool(reply.most_steps == 1)
        change = -state.step * gradient if plain else _corrected(reply.change, gradient, moves)
        threshold = min(1.25 * state.threshold, self.threshold)
        halved = state.halved and bool((x - state.model).square() <= (NEARBY * _least(state)) ** 2)
        state = state._replace(model=x, loss=reply.loss, gradient=gradient, trial=x + change, plain=plain)
        return state._replace(threshold=threshold, dissimilarity=dissimilarity, moves=moves, halved=halved)

    def _observe(self, state: State, reply: Reply) -> Observed:
        move, change = state.trial - state.model, reply.gradient - state.gradient
        seen = secants(self, move, change, reply.mean_square, reply.largest_square)
        seen |= spread(reply.change, reply.square)
        return seen | {
            "local_steps": reply.steps,
            "movement": sqrt(seen["disagreement"] + (move + reply.change).square()),
            "eta_L": state.step * seen["smoothness"],
            "K_eta_delta": reply.steps * state.step * seen["dissimilarity"],
        }


def _retreat(state: State) -> State:
    """Try one gradient step from the last good model next. If that is what failed, η was too long."""
    step = state.step / 2 if state.plain else state.step
    threshold = state.threshold if state.plain else state.threshold / 2
    return _plain(state._replace(threshold=threshold, halved=state.halved or state.plain), step)


def _plain(state: State, step: Any) -> State:
    return state._replace(trial=state.model - step * state.gradient, plain=True, step=step)


def _least(state: State) -> float:
    """The length of a move that is lost in the model's rounding; 0 for fractions."""
    rounding = rounding_of(state.model)
    return 4 * rounding * max(state.model.norm(), state.start_norm) if rounding else 0


def _lengthened(state: State) -> State:
    """The state with an η whose plain step shows in the model."""
    if (least := _least(state)) and 0 < (length := (state.step * state.gradient).norm()) <= least:
        return _plain(state, state.step * float(LENGTHENING * least / length))
    return state


def _corrected(change: Vector, gradient: Vector, moves: Moves) -> Vector:
    """`change`, shifted to the lowest point along each past move, whose curvature the controls have shown."""
    for move, gradient_change in moves:
        if (curvature := move.dot(gradient_change)) > 0:
            change = change - move * ((gradient.dot(move) + gradient_change.dot(change)) / curvature)
    return change
