"""L-BFGS on the summed gradients: the baseline that local work has to beat."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from fedkeel.errors import InputError, NonFiniteReply
from fedkeel.exchange import MEAN
from fedkeel.methods.base import Clients, Method, Observed
from fedkeel.methods.guard import Point, Search, flatten
from fedkeel.methods.site import Site
from fedkeel.values import check_count
from fedkeel.vector import Vector


class Reply(NamedTuple):
    loss: Annotated[Any, MEAN]
    gradient: Annotated[Vector, MEAN]


class State(NamedTuple):
    model: Vector
    search: Search


@dataclass(frozen=True, kw_only=True)
class LBFGS(Method):
    """One loss and gradient per exchange, and no local work. A step that raises the loss is cut back.

    Args:
        pairs: how many past steps the server remembers.
    """

    pairs: int = 30

    adaptive: ClassVar[bool] = True
    rational: ClassVar[bool] = False
    brief: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("pairs", self.pairs)

    def resolve(self, *, size: int, sampled: bool) -> Method:
        if sampled:
            raise InputError(
                "LBFGS compares the pooled loss between rounds, so it needs every client in each"
            )
        return self

    def client(self, site: Site, memory: None, x: Vector) -> tuple[Reply, None]:
        return Reply(*site.loss_and_gradient(x)), None

    def _ask(self, clients: Clients, x: Vector) -> Point:
        reply = clients.exchange(self.client, x)
        return Point(flatten(x), float(reply.loss), flatten(reply.gradient))

    def start(self, clients: Clients, model: Vector) -> State:
        good = self._ask(clients, model)
        unit_step = 1 / (float(good.gradient @ good.gradient) ** 0.5 or 1)
        return State(model, Search.begin(model, good, unit_step))

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        model, tried = state
        try:
            search, verdict = tried.judge(self._ask(clients, model.like(tried.trial)))
        except NonFiniteReply:
            search, verdict = tried.judge(None)
        if not verdict.accepted:
            clients.discard()  # the trial's running statistics go with it
        curvature = search.curvature
        if verdict.secant is not None:
            curvature = curvature.learn([verdict.secant], self.pairs)
        search = search.aim(model, curvature)
        return State(model.like(search.good.x), search), search.observed(verdict, tried)
