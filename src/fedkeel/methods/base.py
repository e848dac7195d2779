"""What a method is, and what its server function can ask of the clients."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from fedkeel.errors import InputError, NonFiniteReply
from fedkeel.exchange.stable_names import saved_as
from fedkeel.exchange.task import ClientFunction, Task
from fedkeel.methods.local_work import LocalWork
from fedkeel.values import check_choice, fields, given_fields
from fedkeel.vector import Key, Scalar, Tree, Vector

Observed = dict[str, Any]
"""Numbers that a round noticed, which become columns of the history."""

SERVER_ONLY = {"server_only": True}
"""Metadata for a field that no client function reads, and that is therefore never sent."""

LOCAL_SETTINGS = [field.name for field in fields(LocalWork)]


class Clients(Protocol):
    """The clients of this round, as the server sees them."""

    count: int
    """All clients, present or not."""
    sampled: bool
    """Whether a round may leave some out."""
    round: Scalar
    """1 for the first round; 0 in `Method.start`, where every client is present."""
    buffers: Tree
    """The model's buffers. A method that returns to an earlier model puts back those of that time."""

    @property
    def key(self) -> Key:
        """32 random bits for the server's own choices, new in each round."""

    def exchange(self, client: ClientFunction, *message: Any) -> Any:
        """Run `client(site, memory, *message) -> (reply, memory)` at each client, and reduce the replies.

        Raises `NonFiniteReply` if a reply holds NaN or infinity; unless caught, that ends the run.
        """

    def discard(self) -> None:
        """Reject the last exchange: the clients keep the memory that they had before it."""


def finite_reply(clients: Clients, client: ClientFunction, *message: Any) -> Any:
    """An exchange at a trial model, which may overflow: the reply, or None if it is not finite."""
    try:
        return clients.exchange(client, *message)
    except NonFiniteReply:
        return None


@saved_as("base.State")
class State(NamedTuple):
    """The server's state, for a method that remembers only the model."""

    model: Vector


class OwnModel(NamedTuple):
    """A whole model, such as the one that a client would use."""

    params: Vector
    buffers: Tree


class Method(Task):
    """A method: a frozen dataclass with the server function `round` and client functions `client*`.

    Every engine, `fk.stability` and `fk.compare` run these same functions.
    """

    adaptive: ClassVar[bool] = False
    """True if `round` branches on values. Python then drives it, and no one linear map describes it."""

    rational: ClassVar[bool] = True
    """False if the method needs roots or floating-point libraries, and so cannot run on fractions."""

    brief: ClassVar[bool] = False
    """True if a whole run passes over the rows so few times that NumPy ends it before JAX has compiled."""

    needs_every_client: ClassVar[bool] = False
    """True if no round can do without a client, as when pooled losses are compared."""

    scannable: ClassVar[bool] = True
    """False if `round` must run in Python, although its rule does not depend on values."""

    robust: ClassVar[bool] = False
    """True if `round` can take replies that are not finite."""

    personal: ClassVar[bool] = False
    """True if each client has a model of its own, which `own_model` gives."""

    updates: ClassVar[tuple[str, ...] | None] = None
    """The fields of its replies that may be compressed: vectors of which a part can follow in a later round.

    None stands for every vector, and keeps a compressed run off the compiled engine.
    """

    rough_update: ClassVar[str | None] = None
    """Of two `updates`, the one that matters less, so that a compressor may spend more on the other."""

    vectors_down: ClassVar[int] = 1
    """How many of the first vectors of its messages a client may know only roughly."""

    local_names: ClassVar[Mapping[str, str | None]] = {}
    """The method's own names for settings of `LocalWork`, as in `{"step": "lr"}`.

    A setting that is not listed goes by its standard name. None says that the method lacks it.
    """

    @property
    def local_work(self) -> LocalWork | None:
        """The settings under their standard names; None if it has none, so no local steps and no batches."""
        names = {name: name for name in LOCAL_SETTINGS if hasattr(self, name)}
        for standard, own in self.local_names.items():
            check_choice(f"a key of {type(self).__name__}.local_names", standard, LOCAL_SETTINGS)
            if own is not None and not hasattr(self, own):
                raise InputError(f"{type(self).__name__}.local_names names {own!r}, which it does not have")
        found = {name: getattr(self, own) for name, own in {**names, **self.local_names}.items() if own}
        return LocalWork(**found) if found else None

    def setting_name(self, setting: str) -> str | None:
        """The keyword by which a user gives this setting of `LocalWork`; None if it cannot be given."""
        check_choice("a setting of local work", setting, LOCAL_SETTINGS)
        own = self.local_names.get(setting, setting)
        return own if any(field.init and field.name == own for field in fields(self)) else None

    def with_local_work(self, **settings: Any) -> Self:
        """The same method with other settings of `LocalWork`. Local steps and epochs replace each other."""
        if settings.get("local_steps") or settings.get("local_epochs"):
            settings = {"local_steps": None, "local_epochs": None} | settings
        changes, work = {}, self.local_work or LocalWork()
        for setting, value in settings.items():
            if own := self.setting_name(setting):
                changes[own] = value
            elif value != getattr(work, setting):
                raise InputError(f"{type(self).__name__} has no setting for {setting}")
        return dataclasses.replace(self, **changes) if changes else self  # type: ignore[type-var]

    def resolve(self, *, size: int, sampled: bool) -> Method:
        """The method to run for a model of `size` parameters. Raises `InputError` where it cannot run."""
        if sampled and self.needs_every_client:
            raise InputError(
                f"{type(self).__name__} needs every client in each round; "
                "leave out clients_per_round and any quorum, or use Auto"
            )
        return self

    def for_random_loss(self) -> Method:
        """The method to run where the loss may draw random numbers, as dropout does."""
        return self

    def memory(self, model: Vector) -> Tree:
        """What each client remembers at first: a pytree whose shapes then stay the same."""
        return None

    def own_model(self, memory: Tree, common: OwnModel) -> OwnModel:
        """The model of a client with this memory, given the server's."""
        return common

    def shared(self, model: Vector) -> Vector:
        """The part of the model that travels."""
        return model

    def holding_back(self, memory: Tree, update: str, unsent: Vector) -> Tree:
        """A client's memory once compression has left out `unsent`; None adds that to the next update."""
        return None

    def start(self, clients: Clients, model: Vector) -> Any:
        """The server's first state: a NamedTuple with a field `model`."""
        return State(model)

    def round(self, clients: Clients, state: Any) -> tuple[Any, Observed]:
        """The next state, and what was observed. Observing `converged` as true ends the run."""
        raise NotImplementedError

    @property
    def unwrapped(self) -> Method:
        """The method whose settings apply: this one, unless it only adds to another's rounds."""
        return self

    @property
    def label(self) -> str:
        """The call that makes this method, without its defaults."""
        given = given_fields(self).items()
        return f"{type(self).__name__}({', '.join(f'{name}={_short(value)}' for name, value in given)})"


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if callable(value) or hasattr(value, "update"):
        return getattr(value, "__name__", type(value).__name__)
    return repr(value) if isinstance(value, str) else str(value)


def grid(method: type[Method], **choices: Any) -> list[Method]:
    """Every combination of the listed settings. A setting that is not a list is the same in all."""
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(
            f"fk.grid takes a class, as in fk.grid(fk.FedAvg, step=[0.1, 1]), not {method!r:.60}"
        )
    known = [field.name for field in dataclasses.fields(method)]  # type: ignore[arg-type]
    if unknown := [name for name in choices if name not in known]:
        raise InputError(f"{method.__name__} has no setting {unknown[0]}; it has {', '.join(known)}")

    def listed(value: Any) -> list[Any]:
        several = isinstance(value, Iterable) and not isinstance(value, str) and not hasattr(value, "update")
        return [v.item() if hasattr(v, "item") else v for v in value] if several else [value]

    combinations = itertools.product(*map(listed, choices.values()))
    return [method(**dict(zip(choices, values, strict=True))) for values in combinations]
