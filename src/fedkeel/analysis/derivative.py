"""The derivative of a method's round, as a linear map on the part of its state that is in the loop."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fedkeel.analysis.curvature import Curvature
from fedkeel.analysis.frozen import ROUND, CompiledRound, EagerRound, System
from fedkeel.analysis.layout import Layout
from fedkeel.driver.plan import UNTRACEABLE
from fedkeel.errors import NonFiniteReply
from fedkeel.krylov import probe
from fedkeel.methods.base import Method
from fedkeel.methods.local_work import LocalWork
from fedkeel.randomness import seed_key
from fedkeel.vector import is_finite

TINY = 2.0**-200
"""A round rests at zero, so its response to so small a push is its derivative to the last digit."""

MOST_EAGER_STEPS = 40_000  # that take as long as a compilation
SEARCH_ROUNDS = 80  # that a verdict without matrices usually takes
JAX_CALL = 8  # the cost of one from Python, in steps on a small matrix
MOST_GROWTH = 1e100
LATE = 10**6  # a count of rounds by which a bias correction is over
SEEDS = 5  # that must all give the same derivative
NOT_SMOOTH = "is not differentiable where it comes to rest, or its steps are lost in rounding"


class NoDerivative(Exception):
    """No one linear map describes the round. The message says why, in words that follow "this method"."""


class Derivative:
    """The Jacobian of a round at rest on frozen curvature. Call it on a flat vector; the model comes first.

    State that the model does not move at first order (Adam's second moment, a counter), or that does not
    move the model (a diagnostic, a running average), is left out.

    Raises `NoDerivative`, or `OverflowError` if one round magnifies an error beyond measure.
    """

    def __init__(self, curvature: Curvature, method: Method, many: bool = False) -> None:
        """With `many`, it is made to be reused through `of`."""
        if method.adaptive:
            raise NoDerivative("adapts as it runs, so no one linear map describes its round")
        self.work = method.local_work or LocalWork()
        if self.work.local_optimizer != "sgd":
            raise NoDerivative("takes local steps of about one length however small the gradient is")
        self.method, self.model_size = method, curvature.at.size
        self.precision = 10 * math.sqrt(curvature.noise)
        self.round: Callable[..., System] = EagerRound(curvature)
        try:
            self._run_at_rest(curvature, many)
        except NonFiniteReply:
            raise NoDerivative(NOT_SMOOTH) from None
        # A method that adds noise or a constant does not rest at zero, and a tiny push would be lost in it.
        self.push = max(TINY, 1e-6 * float(np.abs(self.after.model.flat()).max()))
        self.layout.scales = self._feedback_parts()
        self.size, self._after = self.layout.size, self.layout.flat(self.after)
        self._probe = probe(self.size, 1)
        self._image = self(self._probe)
        other = probe(self.size, 2)
        if not self._agrees(lambda: self(self._probe + other) - self(other)):
            raise NoDerivative(NOT_SMOOTH)
        self.random = not all(self._same_in(ROUND, seed) for seed in range(1, SEEDS))
        """Whether the method makes a random choice in each round, so that this is one map of many."""

    def _run_at_rest(self, curvature: Curvature, many: bool) -> None:
        """Run the method at rest up to the round that is judged."""
        self.rest = EagerRound(curvature).start(self.method)
        self.layout = Layout(self.rest)
        if (many or self._eager_work(curvature) > MOST_EAGER_STEPS) and CompiledRound.serves(
            curvature, self.method
        ):
            with contextlib.suppress(*UNTRACEABLE, NonFiniteReply):
                self._prefer(CompiledRound(curvature), max(1e-9, 10 * curvature.noise))
        for number in range(1, ROUND):
            self.rest = self.round(self.method, self.rest, number)
        self.rest = _past_warm_up(self.rest)
        self.after = self.round(self.method, self.rest)
        if not is_finite(self.after.model):
            raise NoDerivative(NOT_SMOOTH)

    def _eager_work(self, curvature: Curvature) -> int:
        """What a verdict would cost without compiling, in local steps on a small matrix."""
        steps = len(curvature.problem) * ((self.work.local_steps or 1) + 10)
        if curvature.hessians is None:
            return steps * SEARCH_ROUNDS * JAX_CALL
        return steps * (min(sum(map(np.size, self.layout.leaves)), 100 + 8 * self.model_size) + 20)

    def _prefer(self, compiled: CompiledRound, tolerance: float) -> None:
        """Take the compiled round if it agrees. A method that counts rows sees only one with a matrix."""
        pushed = self.layout.shifted(self.rest, TINY * probe(self.model_size))
        quick, plain = (round_(self.method, pushed).model for round_ in (compiled, self.round))
        if (quick - plain).norm() <= tolerance * max(plain.norm(), TINY):
            self.round = compiled

    def _feedback_parts(self) -> dict[int, float]:
        """The parts that the model moves and that move it, each with its response to a unit of the model."""
        layout, scales, moves = self.layout, {0: 1.0}, dict[int, set[int]]()
        waiting = [0]
        for source in waiting:
            unit = probe(layout.size_of(source))
            pushed = layout.shifted(self.rest, self.push * (np.abs(unit) if source else unit), {source: 1.0})
            response, moves[source] = self._finite(pushed), set()
            for part in range(len(layout.parts)):
                change = layout.flat(response, {part: 1.0}) - layout.flat(self.after, {part: 1.0})
                if (gain := float(np.linalg.norm(change)) / self.push) > self.push**0.5:
                    moves[source].add(part)
                    if part not in scales:
                        scales[part] = gain * scales[source]
                        waiting.append(part)
        looped = {0}
        for _ in moves:
            looped |= {source for source, moved in moves.items() if moved & looped}
        return {part: scales[part] for part in sorted(looped)}

    def _finite(self, pushed: System) -> System:
        """The round after a push. The round at rest was finite, so one that is not has blown up."""
        with contextlib.suppress(NonFiniteReply):
            response = self.round(self.method, pushed)
            if response.model.norm() < MOST_GROWTH * self.push:
                return response
        raise OverflowError

    def of(self, method: Method) -> Derivative:
        """The derivative for the same method with other numbers in its settings."""
        other = copy.copy(self)
        other.method = method
        return other

    def __call__(self, vector: np.ndarray, push: float | None = None) -> np.ndarray:
        push = push or self.push
        after = self.round(self.method, self.layout.shifted(self.rest, push * vector))
        return (self.layout.flat(after) - self._after) / push

    def is_linear(self) -> bool:
        """Whether large moves follow the derivative too, as they do not under clipping or Adam."""
        return self._agrees(lambda: self(self._probe, push=1e3))

    def is_steady(self) -> bool:
        """Whether the next round has the same derivative."""
        return self.random or self._same_in(ROUND + 1, 0)

    def _same_in(self, round_: int, seed: int) -> bool:
        def after(system: System) -> np.ndarray:
            return self.layout.flat(self.round(self.method, system, round_, seed_key(seed)))

        pushed = self.layout.shifted(self.rest, self.push * self._probe)
        return self._agrees(
            lambda: (after(pushed) - (after(self.rest) if self._after.any() else 0)) / self.push
        )

    def _agrees(self, image: Callable[[], np.ndarray]) -> bool:
        try:
            gap = np.linalg.norm(image() - self._image)
        except NonFiniteReply:
            return False
        return bool(gap <= self.precision * max(float(np.linalg.norm(self._image)), 1))


def _past_warm_up(system: System) -> System:
    """The system with optax's bias corrections over, which would otherwise be taken for part of the rule."""

    def corrects(node: Any) -> bool:
        return {"count", "mu"} <= set(getattr(node, "_fields", ()))

    def late(node: Any) -> Any:
        return node._replace(count=np.full_like(node.count, LATE)) if corrects(node) else node

    return jax.tree.map(late, system, is_leaf=corrects)
