"""SCAFFOLD (Karimireddy et al., 2020, Algorithm 1), with clients of weight p_i.

(3) K times, y ← y − η(∇f_i(y) − c_i + c), from y = x.
(4) c_i⁺ = ∇f_i(x) in Option I, and the mean gradient along the path, c_i − c + (x − y)/(Kη), in Option II.
(5) x ← x + η_g · mean(y_i − x) and c ← c + Σ p_i (c_i⁺ − c_i), both over the clients present.

With K plain steps at every client, Option II's c_i⁺ − c_i follows from y_i − x, so it is not sent (Huang et
al., 2024).
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from fedkeel.errors import InputError
from fedkeel.exchange.reduce import MEAN, SUM
from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods.base import Clients, Observed
from fedkeel.methods.local import LocalMethod, spread
from fedkeel.methods.secants import Squares, secants, usual_square
from fedkeel.methods.site import Site
from fedkeel.values import check_choice, check_count
from fedkeel.vector import Scalar, Tree, Vector, sqrt


class Reply(NamedTuple):
    change: Annotated[Vector | None, MEAN] = None
    square: Annotated[Scalar, MEAN] = None
    control_change: Annotated[Vector | None, SUM] = None  # Σ p_i, so c stays the mean over all clients
    squares: Annotated[Squares | None, MEAN] = None  # of the control's change, for the secants
    share: Annotated[Scalar, SUM] = None  # of the clients present, in place of the control's change


@saved_as("scaffold.State")
class State(NamedTuple):
    model: Vector
    control: Vector
    control_point: Vector  # the server model from which the controls were last refreshed
    optimizer: Tree


@dataclass(frozen=True, kw_only=True)
class Scaffold(LocalMethod):
    """FedAvg with each client's drift corrected by a control c_i.

    Args:
        controls: what c_i is during a round. "path": the last round's mean local gradient (Option II).
            "lagged": the gradient at the previous server model (Option I). "fresh": the gradient at
            this round's model, gathered in an exchange of its own.
        control_batch_size: the rows behind a lagged or fresh control; None for all.
    """

    controls: str = "path"
    control_batch_size: int | None = None

    updates: ClassVar = ("change", "control_change")

    @property
    def vectors_down(self) -> int:  # type: ignore[override]
        """The server can work out the controls' change only if it knows the very c that clients used."""
        return 1 if self.sends_one_vector else 2

    @property
    def sends_one_vector(self) -> bool:
        others = self.local_epochs, self.momentum, self.weight_decay, self.clip
        plain = self.local_optimizer in (None, "sgd") and all(setting is None for setting in others)
        return self.controls == "path" and plain

    def memory(self, model: Vector) -> Vector:
        return model.zeros()

    def holding_back(self, own: Vector, update: str, unsent: Vector) -> Vector | None:
        """A control follows what was sent, so that c stays the mean of the c_i."""
        return own - unsent if update == "control_change" else None

    def start(self, clients: Clients, model: Vector) -> State:
        lagged = self.controls == "lagged"
        control = clients.exchange(self.client_control, model).control_change if lagged else model.zeros()
        return State(model, control, model, self.start_server(model))

    def client(
        self, site: Site, own: Vector, x: Vector, shared: Vector, step: Scalar, unit: Scalar = None
    ) -> tuple[Reply, Tree]:
        path = self.descend(site, x, step, offset=shared - own, mean_gradient=self.controls == "path")  # (3)
        reply = Reply()
        if self.controls == "lagged":  # (4), Option I
            reply, own = self.client_control(site, own, x, unit)
        elif path.mean_gradient is not None:  # (4), Option II
            reply = (
                Reply(share=1) if self.sends_one_vector else Reply(control_change=path.mean_gradient - own)
            )
            own = path.mean_gradient
        change = path.end - x
        return reply._replace(change=change, square=change.square()), own

    def client_control(self, site: Site, own: Vector, x: Vector, unit: Scalar = None) -> tuple[Reply, Vector]:
        refreshed = site.gradient(x, self.control_batch_size)
        squares = None if unit is None else Squares.of(refreshed - own, unit)
        return Reply(control_change=refreshed - own, squares=squares), refreshed

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        x, control, step = state.model, state.control, self.scheduled_step(clients)
        exact = self.controls != "path" and self.control_batch_size is None and not clients.sampled
        unit = usual_square(x - state.control_point, self.step if step is None else step) if exact else None
        if self.controls == "fresh":
            refresh = clients.exchange(self.client_control, x, unit)
            reply = clients.exchange(self.client, x, control + refresh.control_change, step)
        else:
            refresh = reply = clients.exchange(self.client, x, control, step, unit)
        if reply.share is not None:
            eta: Scalar = self.step if step is None else step
            refresh = Reply(control_change=-reply.share * (control + reply.change / (self.local_steps * eta)))
        model, optimizer = self.move_server(x, reply.change, state.optimizer)  # (5)
        after = State(model, control + refresh.control_change, x, optimizer)
        return after, self._observe(clients, state, reply, refresh)

    def _observe(self, clients: Clients, state: State, reply: Any, refresh: Any) -> Observed:
        x, change = state.model, reply.change
        point = x if self.controls == "fresh" else state.control_point
        observed = spread(change, reply.square)
        observed["movement"] = sqrt(observed["disagreement"] + (x + change - point).square())
        if refresh.squares is not None:
            observed |= secants(self, x - state.control_point, refresh.control_change, refresh.squares)
        return observed

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("controls", self.controls, ["path", "lagged", "fresh"])
        check_count("control_batch_size", self.control_batch_size, optional=True)
        if self.controls == "path" and self.control_batch_size is not None:
            raise InputError(
                "control_batch_size is for lagged or fresh controls; path controls take no batch"
            )
