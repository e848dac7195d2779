"""Client selection (Tovmasyan et al., 2026, arXiv 2610.35663, Algorithm 2).

One client takes K steps along ∇f_i(y) − c_i + c, and its endpoint is the next model. Meanwhile every client
refreshes its control: c_i ← ∇f_i(x), and c ← Σ p_i c_i.
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np

from fedkeel.errors import InputError
from fedkeel.exchange.reduce import SUM, TOTAL
from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods.base import Clients, Observed
from fedkeel.methods.local import LocalMethod
from fedkeel.methods.site import Site
from fedkeel.randomness import below, fold
from fedkeel.values import check_count
from fedkeel.vector import Scalar, Tree, Vector, namespace, where

CHOICE, KEEP, PLACE = range(-3, 0)  # the server's random draws, apart from the exchanges' 1, 2, …


class Reply(NamedTuple):
    control: Annotated[Vector, SUM]
    change: Annotated[Vector | None, TOTAL] = None  # zero from all but the chosen client
    to_draw: Annotated[Vector | None, TOTAL] = None


@saved_as("selection.State")
class State(NamedTuple):
    model: Vector
    control: Vector
    optimizer: Tree
    draw: Vector | None


@dataclass(frozen=True, kw_only=True)
class ClientSelection(LocalMethod):
    """SCAFFOLD with lagged controls, in which one client's endpoint becomes the server's model.

    Args:
        among: the positions of the clients that may be chosen, uniformly in each round; all by default.
        control_batch_size: the rows behind a control; None for all.
        keep_draw: keep in `result.state.draw` the point that the paper's non-convex bound is about:
            one distributed as a uniform draw from all local iterates before each round's last.
    """

    among: tuple[int, ...] | None = None
    control_batch_size: int | None = None
    keep_draw: bool = False

    needs_every_client: ClassVar[bool] = True
    selects_client: ClassVar[bool] = True
    updates: ClassVar = ("change",)

    def memory(self, model: Vector) -> Vector:
        return model.zeros()

    def start(self, clients: Clients, model: Vector) -> State:
        if self.among and self.among[-1] >= clients.count:
            raise InputError(f"among has {self.among[-1]}, but the clients are 0 to {clients.count - 1}")
        control = clients.exchange(self.client_control, model).control
        return State(model, control, self.start_server(model), model if self.keep_draw else None)

    def client_control(self, site: Site, own: Vector, x: Vector) -> tuple[Reply, Vector]:
        refreshed = site.gradient(x, self.control_batch_size)
        return Reply(refreshed), refreshed

    def client(
        self, site: Site, own: Vector, x: Vector, shared: Vector, step: Scalar, chosen: Scalar, draw: Any
    ) -> tuple[Reply, Vector]:
        def change(steps: Scalar) -> Vector:
            taken = where(site.index == chosen, steps, 0)
            return self.descend(site, x, step, steps=taken, offset=shared - own).end - x

        steps = self.local_steps
        if steps is None:
            steps = self.local_epochs * -(-site.rows // (self.batch_size or site.rows))
        to_draw = None if draw is None else change(below(draw[0], steps) * draw[1])
        moved, refreshed = change(steps), site.gradient(x, self.control_batch_size)
        return Reply(refreshed, moved, to_draw), refreshed

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        x, key, draw = state.model, clients.key, state.draw
        among = namespace(key).asarray(self.among or np.arange(clients.count))
        chosen = among[below(fold(key, CHOICE), len(among))]
        # Round r replaces the draw with probability 1/r, which leaves it uniform over the rounds so far.
        replaces = below(fold(key, KEEP), clients.round) == 0
        asked = None if draw is None else (fold(key, PLACE), replaces)
        reply = clients.exchange(self.client, x, state.control, self.scheduled_step(clients), chosen, asked)
        model, optimizer = self.move_server(x, reply.change, state.optimizer)
        draw = None if draw is None else where(replaces, x + reply.to_draw, draw)
        return State(model, reply.control, optimizer, draw), {"chosen": chosen, "drift": reply.change.norm()}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("control_batch_size", self.control_batch_size, optional=True)
        if self.among is not None:
            if np.ndim(self.among) != 1 or not len(self.among):
                raise InputError(f"among must list the positions of some clients, not {self.among!r}")
            for position in self.among:
                check_count("each of among", position, least=0)
            object.__setattr__(self, "among", tuple(sorted(set(map(int, self.among)))))
