"""The pooled loss and gradient, as tasks."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from fedkeel.exchange.reduce import MEAN
from fedkeel.exchange.task import Task
from fedkeel.methods.site import Site
from fedkeel.vector import Vector


class Pooled(NamedTuple):
    loss: Annotated[Any, MEAN]
    gradient: Annotated[Vector | None, MEAN] = None


@dataclass(frozen=True)
class Evaluation(Task):
    with_gradient: bool = False

    def client(self, site: Site, memory: Any, x: Vector) -> tuple[Pooled, Any]:
        return Pooled(*site.loss_and_gradient(x)) if self.with_gradient else Pooled(site.loss(x)), memory


def summary(pooled: Pooled) -> tuple[Any, Any]:
    """The loss, and the gradient's length or zero."""
    return pooled.loss, 0.0 if pooled.gradient is None else pooled.gradient.norm()
