"""The local optimiser: a chain of stages, as in optax, but as data that every engine's local loop runs.

Each stage turns a direction into another, and the last direction d gives the step y ← y − step · d.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax

from fedkeel.vector import Scalar, Tree, Vector, maximum, sqrt

Unused = tuple[bool, ...]
"""For each leaf of the model, whether the loss gave it no gradient at all. Empty if every leaf has one."""


class Stage:
    """Each subclass is a frozen dataclass whose fields are traced, so that only its kind is compiled."""

    skips_unused: ClassVar[bool] = False
    """Whether it leaves a parameter without a gradient alone, as all of `torch.optim` does."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(cls, list(cls.__annotations__), [])

    def init(self, x: Vector) -> Tree:
        return None

    def update(self, direction: Vector, state: Tree, y: Vector) -> tuple[Vector, Tree]:
        raise NotImplementedError


@dataclass(frozen=True)
class RunningSum(Stage):
    def init(self, x: Vector) -> Vector:
        return x.zeros()

    def update(self, direction: Vector, total: Vector, y: Vector) -> tuple[Vector, Vector]:
        return direction, total + direction


@dataclass(frozen=True)
class Offset(Stage):
    offset: Vector

    def update(self, direction: Vector, state: None, y: Vector) -> tuple[Vector, None]:
        return direction + self.offset, None


@dataclass(frozen=True)
class Clip(Stage):
    length: Scalar

    def update(self, direction: Vector, state: None, y: Vector) -> tuple[Vector, None]:
        return direction * (self.length / sqrt(maximum(direction.square(), self.length**2))), None


@dataclass(frozen=True)
class Proximal(Stage):
    weight: Scalar
    anchor: Vector

    def update(self, direction: Vector, state: None, y: Vector) -> tuple[Vector, None]:
        return direction + self.weight * (y - self.anchor), None


@dataclass(frozen=True)
class WeightDecay(Stage):
    rate: Scalar
    skips_unused = True

    def update(self, direction: Vector, state: None, y: Vector) -> tuple[Vector, None]:
        return direction + self.rate * y, None


@dataclass(frozen=True)
class HeavyBall(Stage):
    momentum: Scalar
    skips_unused = True

    def init(self, x: Vector) -> Vector:
        return x.zeros()

    def update(self, direction: Vector, velocity: Vector, y: Vector) -> tuple[Vector, Vector]:
        velocity = self.momentum * velocity + direction
        return velocity, velocity


class LoopState(NamedTuple):
    """What the local loop carries from step to step."""

    model: Vector
    stages: tuple[Tree, ...]


class LocalOptimizer(NamedTuple):
    step: Scalar
    stages: tuple[Stage, ...]

    @property
    def offsets(self) -> list[Vector] | None:
        """What is added to each gradient, if the stages do nothing else."""
        found = [stage.offset for stage in self.stages if isinstance(stage, Offset)]
        return found if len(found) == len(self.stages) else None

    def init(self, x: Vector) -> LoopState:
        return LoopState(x, tuple(stage.init(x) for stage in self.stages))

    def advance(self, state: LoopState, gradient: Vector, unused: Unused = ()) -> LoopState:
        direction, states = gradient, []
        for stage, before in zip(self.stages, state.stages, strict=True):
            after = stage.update(direction, before, state.model)
            if stage.skips_unused and any(unused):
                after = _kept(unused, (direction, before), after)
            direction = after[0]
            states.append(after[1])
        return LoopState(state.model - self.step * direction, tuple(states))


def _kept(unused: Unused, before: Tree, after: Tree) -> Tree:
    """`after`, with the unused leaves of each of its vectors as they were `before`."""

    def chosen(old: Vector, new: Vector) -> Vector:
        return Vector(map(lambda keep, a, b: a if keep else b, unused, old.leaves, new.leaves), new.structure)

    return jax.tree.map(chosen, before, after, is_leaf=lambda node: isinstance(node, Vector))
