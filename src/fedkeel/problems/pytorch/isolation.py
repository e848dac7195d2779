"""Whether a module and its datasets can work on several threads as they do on one."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import torch

from fedkeel.problems.arrays import digest
from fedkeel.problems.draws import moves_a_generator
from fedkeel.problems.pytorch import data
from fedkeel.problems.pytorch.objective import TorchLoss
from fedkeel.problems.trial import spaced
from fedkeel.vector import Batch

T = TypeVar("T")

SETTERS = ("_enter_dual_level", "_set_sdp_", "_set_mkldnn_", "_set_default_", "_set_deterministic_")
"""How the names begin of PyTorch's functions that set something for all threads of a CPU."""
REWINDING = {"get_state", "set_state"}
"""What checkpointing does to PyTorch's generator, which is harmless while nothing draws."""
TRIAL_ROWS = 8


def sets_shared_state(own: TorchLoss, batch: Batch, draws: bool) -> bool:
    """Its calls are watched, since one trial may not show them in its numbers, as when a mask keeps all."""
    network, calls = own.network, set[str]()
    replica, tensors = network.cleared(), network.tensors(batch)

    def note(_: Any, event: str, function: Any) -> None:
        if event == "c_call" and (
            function.__self__ is torch.default_generator or function.__name__.startswith(SETTERS)
        ):
            calls.add(function.__name__)

    def watched() -> None:
        sys.setprofile(note)
        replica.gradients(replica.loss(tensors))
        with replica.evaluating():
            replica.loss(tensors)

    with own.seeded():
        try:
            _on_another_thread(watched)  # which also leaves a profiler of the user's alone
        except Exception:
            return True
    return bool(calls if draws else calls - REWINDING)


def reads_on_any_thread(own: TorchLoss, client: data.Lazy) -> bool:
    """Not if it holds an SQLite connection, or a generator that the threads would draw from in any order."""
    found = set()

    def read() -> None:
        found.add(digest(jax.tree.map(data.as_array, own.take(client, spaced(len(client), TRIAL_ROWS)))))

    read()  # so that what it opens on first use belongs to the user's thread
    try:
        return not moves_a_generator(lambda: _on_another_thread(read)) and len(found) == 1
    except Exception:
        return False


def _on_another_thread(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()
