"""The pooled loss and gradient, as tasks."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from fedkeel.exchange.reduce import MEAN
from fedkeel.exchange.task import Task
from fedkeel.methods.base import Method, OwnModel
from fedkeel.methods.site import Site
from fedkeel.vector import Tree, Vector


class Pooled(NamedTuple):
    loss: Annotated[Any, MEAN]
    gradient: Annotated[Vector | None, MEAN] = None


@dataclass(frozen=True)
class Evaluation(Task):
    with_gradient: bool = False

    def client(self, site: Site, memory: Any, x: Vector) -> tuple[Pooled, Any]:
        return Pooled(*site.loss_and_gradient(x)) if self.with_gradient else Pooled(site.loss(x)), memory


@dataclass(frozen=True)
class OnOwnModel(Task):
    """An evaluation at the model that each client has in a run of `method`. Its reply holds no vector."""

    method: Method

    recalls: ClassVar[bool] = True

    def model(self, site: Site, memory: Tree, x: Vector) -> OwnModel:
        model = OwnModel(x, site.buffers)
        return self.method.own_model(memory, model) if self.method.personal else model


@dataclass(frozen=True)
class OwnLoss(OnOwnModel):
    def client(self, site: Site, memory: Tree, x: Vector) -> tuple[Pooled, Tree]:
        x, site.buffers = self.model(site, memory, x)
        return Pooled(site.loss(x)), memory


def summary(pooled: Pooled) -> tuple[Any, Any]:
    """The loss, and the gradient's length or zero."""
    return pooled.loss, 0.0 if pooled.gradient is None else pooled.gradient.norm()
