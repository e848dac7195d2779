"""Giving a sweep's data to each worker of a Dask cluster once.

Scattered data is lost with the workers that hold it. A plugin stays with the scheduler, which also
hands it to every worker that restarts or joins later.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from distributed import Client, WorkerPlugin

from fedkeel.analysis.compare.sweep import HELD, Sweep


class Holder(WorkerPlugin):
    def __init__(self, token: str, sweep: Sweep) -> None:
        self.token, self.sweep = token, sweep

    def setup(self, worker: Any) -> None:
        HELD[self.token] = self.sweep

    def teardown(self, worker: Any) -> None:
        HELD.pop(self.token, None)


@contextlib.contextmanager
def held_by_workers(client: Client, token: str, sweep: Sweep) -> Iterator[None]:
    try:
        client.register_plugin(Holder(token, sweep), name=token)
        yield
    finally:
        # Neither a lost scheduler nor a plugin that never arrived may hide the error that ended the sweep.
        with contextlib.suppress(OSError, ValueError):
            client.unregister_worker_plugin(token)
