"""SCAFFOLD whose clients stop when the control is stale, and whose server keeps only a lower loss.

docs/auto.md states the rule and proves its rate. With p the last good model, c = ∇f(p) and x the trial:

1. From y = x, clients step along d = ∇f_i(y) − c_i + c: once, and then while δ̂‖y − p‖ < θ‖d‖.
2. The guard accepts x if f(x) ≤ f(p) − (η/4)‖c‖².
3. If so, x becomes p, and the next trial is x plus the clients' mean change, corrected along the last moves.
4. If not, the next trial is the plain one, p − ηc. η is halved if x was plain too, and otherwise θ is.
"""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

from fedkeel.exchange.reduce import MEAN, TOTAL
from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods.base import Clients, Method, Observed, finite_reply
from fedkeel.methods.local import spread
from fedkeel.methods.rounding import loss_change, rounding_of
from fedkeel.methods.secants import Squares, secants, usual_square
from fedkeel.methods.site import Site
from fedkeel.values import check_count, check_number
from fedkeel.vector import Scalar, Vector, sqrt, where

Moves = tuple[tuple[Vector, Vector], ...]
"""The last accepted moves, newest first, each with the gradient's change over it; zero at first."""

FAIR_STEP = 0.1  # ηL
LENGTHENING = 1.9  # under 2, so that one halving undoes it
NEARBY = 100  # in moves that rounding loses


@saved_as("triggered.Control")
class Control(NamedTuple):
    """What a client remembers: the last good model p, and its own gradient c_i there."""

    point: Vector
    gradient: Vector


class Walk(NamedTuple):
    model: Vector
    steps: Scalar
    fresh: Scalar


class Reply(NamedTuple):
    loss: Annotated[Scalar, MEAN]
    gradient: Annotated[Vector, MEAN]
    change: Annotated[Vector, MEAN]
    square: Annotated[Scalar, MEAN]
    squares: Annotated[Squares, MEAN]  # of the control's change, for the secants
    steps: Annotated[Scalar, MEAN]
    went_on: Annotated[Scalar, TOTAL]  # the clients that took more than one step


@saved_as("triggered.State")
class State(NamedTuple):
    model: Vector
    """The last good model, which is also the control point."""
    loss: Scalar
    gradient: Vector
    trial: Vector
    plain: bool
    """Whether the trial is one gradient step from the model."""
    step: Scalar
    threshold: Scalar
    dissimilarity: float
    """δ̂; NaN until two controls have been seen."""
    moves: Moves
    start_norm: float
    halved: bool = False
    """Whether η has been found too long, with no move to speak of since."""


@dataclass(frozen=True, kw_only=True)
class TriggeredScaffold(Method):
    """SCAFFOLD with lagged controls and no K to tune. The loss of the server's model never rises.

    δ̂ is a secant estimate of the dissimilarity. With `local_steps=1` the method is gradient descent.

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
    needs_every_client: ClassVar[bool] = True
    updates: ClassVar = ("change",)
    vectors_down: ClassVar[int] = 0  # the guard judges the loss at the very trial

    def client(
        self, site: Site, own: Control, x: Vector, shared: Vector, step: Scalar, staleness: Scalar
    ) -> tuple[Reply, Control]:
        """`staleness` is (δ̂/θ)², or negative for a single step."""
        loss, gradient = site.loss_and_gradient(x)
        offset = shared - own.gradient

        def go_on(at: Walk) -> Scalar:
            return at.fresh & (at.steps < self.local_steps)

        def advance(at: Walk) -> Walk:
            direction = site.gradient(at.model) + offset
            fresh = staleness * (at.model - own.point).square() < direction.square()
            return Walk(where(fresh, at.model - step * direction, at.model), at.steps + 1 * fresh, fresh)

        first = x - step * (gradient + offset)
        y, steps, _ = site.loop(go_on, advance, Walk(first, 1, staleness >= 0))
        # A walk that overflowed says nothing against x, which must be judged by its own loss.
        change = where((y - x).square() < math.inf, y - x, x.zeros())
        squares = Squares.of(gradient - own.gradient, usual_square(x - own.point, step))
        reply = Reply(loss, gradient, change, change.square(), squares, steps * 1.0, 1 * (steps > 1))
        return reply, Control(x, gradient)

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        p, c, x, step = state.model, state.gradient, state.trial, state.step
        staleness = (state.dissimilarity / state.threshold) ** 2 if state.dissimilarity < math.inf else -1.0
        reply = finite_reply(clients, self.client, x, c, step, staleness)  # 1
        accepted = reply is not None and bool(_rise(state, reply) <= -step * c.square() / 4)  # 2
        observed = {"step": step, "threshold": state.threshold, "rejected": not accepted}
        if accepted:  # 3
            observed |= self._observe(state, reply)
            moves = ((x - p, reply.gradient - c), *state.moves)[: self.secants]
            plain = bool(reply.went_on == 0)
            change = -step * reply.gradient if plain else _corrected(reply.change, reply.gradient, moves)
            state = state._replace(
                model=x,
                loss=reply.loss,
                gradient=reply.gradient,
                trial=x + change,
                plain=plain,
                threshold=min(1.25 * state.threshold, self.threshold),
                dissimilarity=observed["dissimilarity"],
                moves=moves,
                halved=state.halved and bool((x - p).square() <= (NEARBY * _lost(state)) ** 2),
            )
        else:  # 4
            clients.discard()
            if state.plain:
                state = _plain(state._replace(halved=True), step / 2)
            else:
                state = _plain(state._replace(threshold=state.threshold / 2), step)
        # A step that is lost in rounding marks the minimiser only if η is known not to be far too short.
        if not (state.halved or observed.get("eta_L", 0) >= FAIR_STEP):
            state = _lengthened(state)
        return state, observed | {"converged": (state.step * state.gradient).square() <= _lost(state) ** 2}

    def start(self, clients: Clients, model: Vector) -> State:
        zero = model.zeros()
        reply = clients.exchange(self.client, model, zero, self.step, -1.0)
        state = State(
            model,
            reply.loss,
            reply.gradient,
            trial=model - self.step * reply.gradient,
            plain=True,
            step=self.step,
            threshold=self.threshold,
            dissimilarity=math.nan,
            moves=((zero, zero),) * self.secants,
            start_norm=model.norm(),
        )
        return _lengthened(state)

    def memory(self, model: Vector) -> Control:
        return Control(model.zeros(), model.zeros())

    def __post_init__(self) -> None:
        check_number("step", self.step)
        check_count("local_steps", self.local_steps)
        check_number("threshold", self.threshold)
        check_count("secants", self.secants, least=0)

    def traced_counts(self) -> tuple[str, ...]:
        return ("local_steps",)

    def _observe(self, state: State, reply: Reply) -> Observed:
        move, change = state.trial - state.model, reply.gradient - state.gradient
        seen = secants(self, move, change, reply.squares)
        seen |= spread(reply.change, reply.square)
        return seen | {
            "local_steps": reply.steps,
            "movement": sqrt(seen["disagreement"] + (move + reply.change).square()),
            "eta_L": state.step * seen["smoothness"],
            "K_eta_delta": reply.steps * state.step * seen["dissimilarity"],
        }


def _rise(state: State, reply: Reply) -> Scalar:
    """f(x) − f(p)."""
    mean_slope = (state.trial - state.model).dot(state.gradient + reply.gradient) / 2
    return loss_change(state.loss, reply.loss, mean_slope, rounding_of(state.model))


def _corrected(change: Vector, gradient: Vector, moves: Moves) -> Vector:
    """`change`, shifted to the lowest point along each past move, whose curvature the controls have shown."""
    for move, gradient_change in moves:
        if (curvature := move.dot(gradient_change)) > 0:
            change = change - move * ((gradient.dot(move) + gradient_change.dot(change)) / curvature)
    return change


def _plain(state: State, step: Scalar) -> State:
    return state._replace(trial=state.model - step * state.gradient, plain=True, step=step)


def _lost(state: State) -> float:
    """The length of a move that is lost in the model's rounding; 0 for fractions."""
    rounding = rounding_of(state.model)
    return 4 * rounding * max(state.model.norm(), state.start_norm) if rounding else 0


def _lengthened(state: State) -> State:
    """The state with an η whose plain step shows in the model."""
    if (lost := _lost(state)) and 0 < (length := (state.step * state.gradient).norm()) <= lost:
        return _plain(state, state.step * float(LENGTHENING * lost / length))
    return state
