"""FedAvg with an optimiser on the server: FedAvgM (Hsu et al., 2019) and FedOpt (Reddi et al., 2021).

The optimisers have optax's interface, but are plain arithmetic on vectors, so a round compiles nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

from fedkeel.errors import InputError
from fedkeel.methods.fedavg import FedAvg
from fedkeel.methods.local import LocalMethod
from fedkeel.values import check_number
from fedkeel.vector import Vector, namespace


class Momentum(NamedTuple):
    """m ← β m + Δ, and the update is m."""

    beta: Any

    def init(self, params: Any) -> Vector:
        return Vector.of(params).zeros()

    def update(self, gradient: Any, velocity: Vector, params: Any = None) -> tuple[Any, Vector]:
        velocity = self.beta * velocity - Vector.of(gradient)
        return velocity.tree, velocity


class Adaptive(NamedTuple):
    """m ← β₁ m + (1 − β₁) Δ, and the update is m/(√v + τ), from m = v = 0 and with no bias correction."""

    beta1: Any
    tau: Any
    second_moment: Callable[[Vector, Vector], Vector]
    """The next v, from v and Δ²."""

    def init(self, params: Any) -> tuple[Vector, Vector]:
        zero = Vector.of(params).zeros()
        return zero, zero

    def update(self, gradient: Any, moments: tuple[Vector, Vector], params: Any = None) -> tuple[Any, Any]:
        change = -Vector.of(gradient)
        first = self.beta1 * moments[0] + (1 - self.beta1) * change
        second = self.second_moment(moments[1], change * change)
        return (first / (second.map(_root) + self.tau)).tree, (first, second)


def _root(leaf: Any) -> Any:
    """The square root, with the slope at zero taken as zero so that a round can be differentiated at rest."""
    return namespace(leaf).sqrt(leaf + (leaf == 0)) * (leaf != 0)


@dataclass(frozen=True, kw_only=True)
class _Named(FedAvg):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.server_optimizer is not None:
            raise InputError(
                f"{type(self).__name__} has its own optimiser; give server_optimizer to fk.FedAvg"
            )

    def without_optimizer(self) -> LocalMethod:
        return FedAvg(
            **{field.name: getattr(self, field.name) for field in fields(FedAvg)} | {"server_step": 1}
        )


@dataclass(frozen=True, kw_only=True)
class FedAvgM(_Named):
    """FedAvg with heavy-ball momentum on the server."""

    server_momentum: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("server_momentum", self.server_momentum, zero=True, below=1)

    @property
    def optimizer(self) -> Momentum:
        return Momentum(self.server_momentum)


@dataclass(frozen=True, kw_only=True)
class _FedOpt(_Named):
    server_step: float = 0.01
    beta1: float = 0.9
    tau: float = 1e-3

    rational: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("beta1", self.beta1, zero=True, below=1)
        check_number("tau", self.tau)

    @property
    def optimizer(self) -> Adaptive:
        return Adaptive(self.beta1, self.tau, self.second_moment)

    def second_moment(self, v: Vector, square: Vector) -> Vector:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class FedAdagrad(_FedOpt):
    """The server moves by server_step · m/(√v + tau), where v is the sum of all squared mean changes."""

    server_step: float = 0.1

    def second_moment(self, v: Vector, square: Vector) -> Vector:
        return v + square


@dataclass(frozen=True, kw_only=True)
class FedAdam(_FedOpt):
    """The server moves by server_step · m/(√v + tau), where v is a running mean of squared changes."""

    beta2: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("beta2", self.beta2, zero=True, below=1)

    def second_moment(self, v: Vector, square: Vector) -> Vector:
        return self.beta2 * v + (1 - self.beta2) * square


@dataclass(frozen=True, kw_only=True)
class FedYogi(FedAdam):
    """FedAdam, except that v moves towards the squared change by an amount that does not depend on v."""

    def second_moment(self, v: Vector, square: Vector) -> Vector:
        return v - (1 - self.beta2) * square * (v - square).map(lambda leaf: namespace(leaf).sign(leaf))
