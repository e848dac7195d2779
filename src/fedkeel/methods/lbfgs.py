"""L-BFGS (Nocedal and Wright, Numerical Optimization, Algorithm 7.5) on the pooled gradient.

The next trial is x − B∇f(x), where B is the inverse Hessian that the last pairs (Δx, Δ∇f) define. In place of
a line search, the guard limits the step's length and takes each exchange as one trial.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

from fedkeel.exchange.reduce import MEAN
from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods.base import Clients, Method, Observed, finite_reply
from fedkeel.methods.guard import Search, Visited, flatten
from fedkeel.methods.site import Site
from fedkeel.values import check_count
from fedkeel.vector import Scalar, Vector


class Reply(NamedTuple):
    loss: Annotated[Scalar, MEAN]
    gradient: Annotated[Vector, MEAN]


@saved_as("lbfgs.State")
class State(NamedTuple):
    model: Vector
    search: Search


@dataclass(frozen=True, kw_only=True)
class LBFGS(Method):
    """The baseline that local work has to beat: one loss and gradient per exchange, and no local steps.

    Args:
        pairs: how many past steps the server remembers.
    """

    pairs: int = 30

    adaptive: ClassVar[bool] = True
    rational: ClassVar[bool] = False
    brief: ClassVar[bool] = True
    needs_every_client: ClassVar[bool] = True
    updates: ClassVar = ()

    def __post_init__(self) -> None:
        check_count("pairs", self.pairs)

    def client(self, site: Site, memory: None, x: Vector) -> tuple[Reply, None]:
        return Reply(*site.loss_and_gradient(x)), None

    def start(self, clients: Clients, model: Vector) -> State:
        reply = clients.exchange(self.client, model)
        good = Visited.at(flatten(model), reply)
        unit_step = 1 / (float(good.gradient @ good.gradient) ** 0.5 or 1)
        return State(model, Search.begin(model, good, unit_step))

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        model, tried = state
        reply = finite_reply(clients, self.client, model.like(tried.trial))
        search, judgement = tried.judge(reply and Visited.at(tried.trial, reply))
        if not judgement.accepted:
            clients.discard()  # the trial's running statistics go with it
        curvature = search.curvature
        if judgement.secant is not None:
            curvature = curvature.learn([judgement.secant], self.pairs)
        search = search.aim(model, curvature)
        return State(model.like(search.good.x), search), search.observed(judgement, tried)
