"""What the methods with local steps share: their settings, the server's step and the clients' spread."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from fedkeel.errors import InputError
from fedkeel.methods.base import SERVER_ONLY, Clients, Method, Observed
from fedkeel.methods.local_optimizers import LOCAL_OPTIMIZERS
from fedkeel.methods.local_work import LocalWork, Step
from fedkeel.methods.site import Path, Site
from fedkeel.values import check_choice, check_count, check_number
from fedkeel.vector import Scalar, Tree, Vector, is_traced, maximum, on_host, scalar_for, sqrt


@dataclass(frozen=True, kw_only=True)
class LocalMethod(Method):
    """A method whose clients take gradient steps and whose server follows their mean change.

    Args:
        step: the local step η, or a schedule: a function of the round, counted from 0.
        local_steps: K, the steps per round. One, unless this or `local_epochs` is given.
        local_epochs: passes over a client's rows per round; the short last batch of each is kept.
        batch_size: None for exact gradients.
        server_step: the factor on the clients' mean change.
        server_optimizer: an optax optimiser, which takes minus that change as its gradient.
        local_optimizer: "sgd" (the default), "adam" or "adamw", as in `torch.optim`, restarted each round.
        momentum: local heavy-ball momentum; for Adam, β₁, which is 0.9 by default.
        weight_decay: adds this times the local model to each gradient; for AdamW, which takes 0.01 by
            default, to each step's direction.
        clip: the greatest length of a local (corrected) gradient.
    """

    step: Step
    local_steps: int | None = None
    local_epochs: int | None = None
    batch_size: int | None = None
    server_step: float = 1
    server_optimizer: Any = field(default=None, metadata=SERVER_ONLY)
    local_optimizer: str | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    clip: float | None = None

    def __post_init__(self) -> None:
        if not callable(self.step):
            check_number("step", self.step)
        for name in ("local_steps", "local_epochs", "batch_size"):
            check_count(name, getattr(self, name), optional=True)
        if self.local_steps is not None and self.local_epochs is not None:
            raise InputError("give local_steps or local_epochs, not both")
        if self.local_steps is None and self.local_epochs is None:
            object.__setattr__(self, "local_steps", 1)
        check_number("server_step", self.server_step)
        if self.server_optimizer is not None and not hasattr(self.server_optimizer, "update"):
            raise InputError(f"server_optimizer must be an optax optimiser, not {self.server_optimizer!r}")
        if self.local_optimizer is not None:
            check_choice("local_optimizer", self.local_optimizer, LOCAL_OPTIMIZERS)
        if self.momentum is not None:
            check_number("momentum", self.momentum, zero=True, below=1)
        if self.weight_decay is not None:
            check_number("weight_decay", self.weight_decay, zero=True)
        if self.clip is not None:
            check_number("clip", self.clip)

    @property
    def rational(self) -> bool:  # type: ignore[override]
        return self.local_optimizer in (None, "sgd") and self.clip is None and self.server_optimizer is None

    def traced_counts(self) -> tuple[str, ...]:
        return ("local_steps",) if self.batch_size is None else ()

    def scheduled_step(self, clients: Clients) -> Any:
        """This round's step if it follows a schedule, which only the server has; otherwise None."""
        if not callable(self.step):
            return None
        step = on_host(self.step(clients.round - 1))
        if not is_traced(step) and not 0 <= step < math.inf:
            raise InputError(f"the schedule gives a step of {step}; each must be finite and at least 0")
        return step

    def descend(self, site: Site, x: Vector, scheduled_step: Scalar = None, **more: Any) -> Path:
        """The local steps with these settings. `more` goes to `Site.descend`, and may replace `steps`."""
        return site.descend(
            x,
            self.step if scheduled_step is None else scheduled_step,
            more.pop("steps", self.local_steps),
            epochs=self.local_epochs,
            batch_size=self.batch_size,
            local_optimizer=self.local_optimizer or "sgd",
            momentum=self.momentum,
            weight_decay=self.weight_decay,
            clip=self.clip,
            **more,
        )

    @property
    def optimizer(self) -> Any:
        """The server's optimiser, given or built in, or None. It can serve as another method's too."""
        return self.server_optimizer

    @property
    def local_work(self) -> LocalWork:
        work = super().local_work or LocalWork()
        return replace(work, local_optimizer=self.local_optimizer or "sgd", server_optimizer=self.optimizer)

    def without_optimizer(self) -> "LocalMethod":
        """The method with the same local steps and a plain server. Both rest at the same models."""
        return replace(self, server_optimizer=None)

    def start_server(self, model: Vector) -> Tree:
        """The first state of the server's optimiser."""
        return None if self.optimizer is None else on_host(self.optimizer.init(model.tree))

    def move_server(self, model: Vector, change: Vector, optimizer: Tree) -> tuple[Vector, Any]:
        """The next model and optimiser state, given the clients' mean change."""
        if self.optimizer is not None:
            from_optax = type(self.optimizer).__module__.startswith("optax")
            # Compiled, optax makes one call, and not one for each operation and leaf.
            rule = jax.jit(self.optimizer.update) if from_optax else self.optimizer.update
            update, optimizer = on_host(rule((-change).tree, optimizer, model.tree))
            change = Vector.of(update)
        # Leaf by leaf, so that the scaled change is never a whole copy of the model.
        return model.map(lambda x, move: x + move * scalar_for(move, self.server_step), change), optimizer


def spread(change: Vector, square: Scalar) -> Observed:
    """How the clients' endpoints lie, from the means of y_i − x and of its squared length."""
    return {"disagreement": maximum(square - change.square(), 0), "drift": sqrt(square)}
