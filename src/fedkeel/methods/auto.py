"""Auto: a guarded quasi-Newton server that learns four directions of curvature from each exchange.

docs/auto.md states the method. The first trial is the mean of the clients' own solutions. Then, in a round:

1. Clients report the loss and gradient at the trial, and the Hessian's products with three probes. Where the
   server's memory cannot hold the whole Hessian, every second round trades one probe for a local solve.
2. The guard accepts the trial if the loss fell.
3. The memory learns the BFGS pairs. The errors that it made on the probes are the next probes.
4. The next trial is the memory's quasi-Newton step from the last good model.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import numpy as np

from fedkeel.exchange.reduce import MEAN
from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods.auto_stochastic import StochasticAuto
from fedkeel.methods.base import Clients, Method, Observed, finite_reply
from fedkeel.methods.guard import Judgement, Search, Visited, flatten
from fedkeel.methods.local_solver import hessian_times, minimise, solve
from fedkeel.methods.probes import MOST_PAIRS, as_probes, learn
from fedkeel.methods.site import Site
from fedkeel.values import check_count
from fedkeel.vector import Scalar, Vector, minimum, quotient, scalar_for

LOCAL_STEPS = 32
FIRST_PROX = 0.005  # times a client's curvature along its gradient
SMALL_SITE_PROX = 0.05  # more of it, in full for a site with no more rows than parameters
LATER_PROX = 0.3  # times the pooled curvature along the last step
FIRST_SOLVING_ROUND = 12  # an easy problem is done by then, at a third of the local work


class Opening(NamedTuple):
    loss: Annotated[Scalar, MEAN]
    gradient: Annotated[Vector, MEAN]
    change: Annotated[Vector, MEAN]
    product: Annotated[Vector, MEAN]
    curvature: Annotated[Scalar, MEAN]
    prox: Annotated[Scalar, MEAN]
    steps: Annotated[Scalar, MEAN]


class Reply(NamedTuple):
    loss: Annotated[Scalar, MEAN]
    gradient: Annotated[Vector, MEAN]
    products: Annotated[tuple[Vector, ...], MEAN]
    solution: Annotated[Vector | None, MEAN] = None
    steps: Annotated[Scalar, MEAN] = None


@saved_as("auto.State")
class State(NamedTuple):
    model: Vector
    search: Search
    probes: np.ndarray
    prox: float
    first_loss: float
    first_steps: float


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    """The method with nothing to tune: it chooses its steps and its local work, and undoes a bad round.

    Args:
        batch_size: None for exact gradients.
        local_steps: a cap on a client's local steps in one exchange.
    """

    batch_size: int | None = None
    local_steps: int | None = None

    adaptive: ClassVar[bool] = True
    rational: ClassVar[bool] = False
    brief: ClassVar[bool] = True

    def client(self, site: Site, memory: None, x: Vector, probes: tuple[Vector, ...]) -> tuple[Reply, None]:
        products = tuple(hessian_times(site, x, probe) for probe in probes)
        return Reply(*site.loss_and_gradient(x), products), None

    def client_solve(
        self, site: Site, memory: None, x: Vector, probes: tuple[Vector, ...], target: Vector, prox: Scalar
    ) -> tuple[Reply, None]:
        solution, steps = solve(site, x, target, prox, self.local_steps or LOCAL_STEPS)
        return self.client(site, memory, x, probes)[0]._replace(solution=solution, steps=steps * 1.0), None

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        model, tried = state.model, state.search
        reply = self._ask(clients, state)  # 1
        search, judgement = tried.judge(reply and Visited.at(tried.trial, reply))  # 2
        if not judgement.accepted:
            clients.discard()  # the trial's running statistics go with it

        curvature, probes, prox = search.curvature, state.probes, state.prox
        if reply is not None and judgement.secant is not None:  # 3
            curvature, wanted = learn(curvature, judgement.secant, probes, reply.products, reply.solution)
            probes = as_probes(wanted, search.good.gradient)
            for s, y in curvature.usable([judgement.secant]):
                prox = LATER_PROX * float(s @ y)
        search = search.aim(model, curvature)  # 4

        shown = search.trial if _is_safe(search, judgement, state.first_loss) else search.good.x
        observed = search.observed(judgement, tried) | _work(clients, state, reply)
        return state._replace(model=model.like(shown), search=search, probes=probes, prox=prox), observed

    def _ask(self, clients: Clients, state: State) -> Reply | None:
        model, search = state.model, state.search
        x, probes = model.like(search.trial), tuple(map(model.like, state.probes))
        if model.size > MOST_PAIRS and clients.round >= FIRST_SOLVING_ROUND and clients.round % 2 == 0:
            residual = search.curvature.unexplained(search.good.gradient)
            if length := np.linalg.norm(residual):
                target = model.like(residual / length)
                return finite_reply(clients, self.client_solve, x, probes[:-1], target, state.prox)
        return finite_reply(clients, self.client, x, probes)

    def client_open(self, site: Site, memory: None, x: Vector) -> tuple[Opening, None]:
        loss, gradient = site.loss_and_gradient(x)
        product = hessian_times(site, x, gradient * quotient(1, gradient.norm()))
        curvature, cap = product.norm(), self.local_steps or LOCAL_STEPS
        share = FIRST_PROX + SMALL_SITE_PROX * minimum(x.size / site.rows, 1.0)
        prox = scalar_for(curvature, share) * curvature
        y, steps = minimise(site, x, loss, gradient, prox, cap)
        return Opening(loss, gradient, y - x, product, curvature, prox, steps * 1.0), None

    def start(self, clients: Clients, model: Vector) -> State:
        reply = clients.exchange(self.client_open, model)
        good, change = Visited.at(flatten(model), reply), flatten(reply.change)
        curvature = float(reply.curvature) or float(np.linalg.norm(good.gradient)) or 1.0
        search = Search.begin(model, good, 1 / curvature, change)
        probes = as_probes([good.gradient, change, flatten(reply.product)], good.gradient)
        return State(model, search, probes, float(reply.prox), good.loss, float(reply.steps))

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, optional=True)
        check_count("local_steps", self.local_steps, optional=True)

    def resolve(self, *, size: int, sampled: bool) -> Method:
        return self if self.batch_size is None and not sampled else self.for_random_loss()

    def for_random_loss(self) -> Method:
        return StochasticAuto(batch_size=self.batch_size, local_steps=self.local_steps)


def _is_safe(search: Search, judgement: Judgement, first_loss: float) -> bool:
    """Whether to report the trial before it is judged: only a small last step of a fast finish."""
    expected = min(judgement.fall / 4, 1e-4 * (first_loss - search.good.loss))
    return judgement.accepted and not search.converged and search.promise < expected


def _work(clients: Clients, state: State, reply: Reply | None) -> Observed:
    """The local work behind a round's trial and reply; the first round's is that of the opening exchange."""
    if reply is not None and reply.solution is not None:
        return {"local_steps": float(reply.steps), "prox": state.prox}
    first = clients.round == 1
    return {"local_steps": state.first_steps if first else 0.0, "prox": state.prox if first else np.nan}
