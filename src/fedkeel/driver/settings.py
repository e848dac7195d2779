"""The settings of a run, checked before any work."""

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from typing import Any

from fedkeel.errors import InputError
from fedkeel.methods.compression.compressors import Compressor
from fedkeel.methods.fine_tuning import FineTuning
from fedkeel.values import check_count, check_number


@dataclass(frozen=True, kw_only=True)
class Settings:
    rounds: int
    seed: int = 0
    clients_per_round: int | None = None
    dropout: float = 0
    eval_every: int = 1
    keep_iterates: bool = False
    stop_early: bool = True
    tol: float | None = None
    rest: float | None = None
    verify: bool = True
    checkpoint: str | PathLike[str] | None = None
    checkpoint_every: int | None = None
    compression: Compressor | None = None
    tuning: FineTuning | None = None
    scores: Callable[..., dict[str, Any]] | None = None
    """Held-out scores of (model, buffers), or of (model, buffers, each client's own model)."""
    callback: Callable[..., Any] | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        for name in ("rounds", "seed", "eval_every"):
            check_count(name, getattr(self, name), least=0)
        for name in ("clients_per_round", "checkpoint_every"):
            check_count(name, getattr(self, name), optional=True)
        if self.rest is not None:
            check_number("rest", self.rest, below=1)
        if self.tol is not None:
            check_number("tol", self.tol, zero=True)
        if self.checkpoint_every is not None and self.checkpoint is None:
            raise InputError("checkpoint_every needs a folder to save in: give checkpoint= too")
        if self.callback is not None and not callable(self.callback):
            raise InputError(f"callback must be a function callback(row, params), not {self.callback!r}")

    def evaluates(self, round_: int) -> bool:
        return self.eval_every > 0 and round_ % self.eval_every == 0
