"""A user's loss written in JAX, differentiated automatically."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np

from fedkeel.errors import InputError
from fedkeel.problems.arrays import nudged
from fedkeel.problems.objective import Objective
from fedkeel.problems.trial import telling_rows
from fedkeel.vector import Array, Batch, Scalar, Vector

EAGER_CHUNK = 128
# For a check, whose cost is all compilation.
RUN_ONCE = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


@dataclass(frozen=True)
class JaxLoss(Objective):
    function: Callable[..., Any]
    convolves: bool = False
    groups_channels: bool = False
    couples_rows: bool = False
    """Whether the user says that it is not a mean over rows."""

    jittable: ClassVar[bool] = True

    @classmethod
    def checked(
        cls, function: Callable[..., Any], start: Vector, client: Batch, couples_rows: bool = False
    ) -> JaxLoss:
        """Trace `function` once, so that a mismatch of shapes is named before any work."""
        if not callable(function):
            raise InputError(f"loss must be a function loss(params, batch), not {type(function).__name__}")
        with jax.enable_x64(start.double):
            try:
                program = jax.make_jaxpr(function)(start.tree, client)
            except (TypeError, ValueError, LookupError) as error:
                raise InputError(f"loss(params, batch) fails on the first client: {error}") from error
        if [out.shape for out in program.out_avals] != [()]:
            raise InputError(f"loss must return one number, the mean over the batch, not {program.out_avals}")
        groups = {int(count) for count in re.findall(r"feature_group_count=(\d+)", str(program))}
        return cls(function, bool(groups), max(groups, default=1) > 1, bool(couples_rows))

    def engine(self, problem: Any) -> str:
        return "compiled" if self.loops and not self.is_coupled(problem) else "eager"

    @property
    def loops(self) -> bool:
        # XLA's CPU compiler has fast grouped convolutions only outside its loops.
        return not (self.groups_channels and jax.default_backend() == "cpu")

    def chunk(self, problem: Any) -> int | None:
        return None if self.is_coupled(problem) else min(EAGER_CHUNK, int(problem.rows.max()))

    def threaded(self, problem: Any) -> bool:
        return self.convolves or problem.start.size > 20_000

    def evaluating(self) -> JaxLoss:
        """This loss in evaluation mode."""
        return self

    def is_coupled(self, problem: Any) -> bool:
        """Whether the loss is said or seen not to be a mean over rows, so that padding would change it."""
        if self.couples_rows or problem.uneven:
            return True
        if "couples rows" not in problem.cache:
            try:
                with jax.enable_x64(problem.double):
                    whole, by_row = self._both_ways(nudged(problem.start), telling_rows(problem.clients))
            except (TypeError, ValueError, IndexError):  # it takes no lone row, as with squeeze()
                whole = by_row = np.nan
            tolerance = 1e-11 if problem.double else 1e-5
            alike = np.isclose(float(whole), float(by_row), rtol=tolerance, atol=tolerance * 1e-2)
            problem.cache["couples rows"] = not alike
        return problem.cache["couples rows"]

    @functools.partial(jax.jit, compiler_options=RUN_ONCE)
    def _both_ways(self, x: Vector, batch: Batch) -> tuple[Any, Any]:
        return self.mean(x, batch), self._by_row(x, batch).mean()

    def mean(self, x: Vector, batch: Batch) -> Scalar:
        return self.function(x.tree, batch)

    def _by_row(self, x: Vector, batch: Batch) -> Any:
        return jax.vmap(lambda row: self.mean(x, jax.tree.map(lambda v: v[None], row)))(batch)

    def _value(self, x: Vector, batch: Batch, weights: Array | None) -> Scalar:
        return self.mean(x, batch) if weights is None else self._by_row(x, batch) @ weights

    @jax.jit
    def loss(self, x: Vector, batch: Batch, weights: Array | None) -> Scalar:
        return self._value(x, batch, weights)

    @jax.jit
    def gradient(self, x: Vector, batch: Batch, weights: Array | None) -> Vector:
        return jax.grad(self._value)(x, batch, weights)

    @jax.jit
    def loss_and_gradient(self, x: Vector, batch: Batch, weights: Array | None) -> tuple[Any, Vector]:
        return jax.value_and_grad(self._value)(x, batch, weights)

    @jax.jit
    def hessian_product(self, x: Vector, direction: Vector, batch: Batch, weights: Array | None) -> Vector:
        return jax.jvp(lambda y: self.gradient(y, batch, weights), (x,), (direction,))[1]

    @jax.jit
    def hessian(self, x: Vector, batch: Batch, weights: Array | None) -> Array:
        return jax.hessian(lambda flat: self._value(x.like(flat), batch, weights))(x.flat())
