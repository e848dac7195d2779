"""FedAvg with an optimiser on the server, which takes Δ = mean(y_i − x). All of it starts from m = v = 0.

FedAvgM (Hsu et al., 2019):  m ← βm + Δ, and x ← x + η_g m.
FedOpt (Reddi et al., 2021, Algorithm 2):  m ← β₁m + (1 − β₁)Δ, and x ← x + η_g m/(√v + τ), after

    FedAdagrad  v ← v + Δ²
    FedAdam     v ← β₂v + (1 − β₂)Δ²
    FedYogi     v ← v − (1 − β₂)Δ² sign(v − Δ²)
"""

from dataclasses import dataclass, fields, replace
from typing import ClassVar

from fedkeel.errors import InputError
from fedkeel.methods.fedavg import FedAvg
from fedkeel.methods.local import LocalMethod
from fedkeel.methods.server_optimizers import Adaptive, Momentum
from fedkeel.values import check_number
from fedkeel.vector import Vector, namespace


@dataclass(frozen=True, kw_only=True)
class _OwnOptimizer(FedAvg):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.server_optimizer is not None:
            raise InputError(
                f"{type(self).__name__} has its own optimiser; give server_optimizer to fk.FedAvg"
            )

    def without_optimizer(self) -> LocalMethod:
        settings = {field.name: getattr(self, field.name) for field in fields(FedAvg)}
        return replace(FedAvg(**settings), server_step=1)


@dataclass(frozen=True, kw_only=True)
class FedAvgM(_OwnOptimizer):
    """FedAvg with heavy-ball momentum on the server."""

    server_momentum: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("server_momentum", self.server_momentum, zero=True, below=1)

    @property
    def optimizer(self) -> Momentum:
        return Momentum(self.server_momentum)


@dataclass(frozen=True, kw_only=True)
class _FedOpt(_OwnOptimizer):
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
