"""Carrying out a sweep's batches through joblib: here, in other processes, or on a Dask cluster."""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import joblib

from fedkeel.analysis.compare.sweep import HELD, Batch, Finished, Sweep
from fedkeel.engines.engine import CORES
from fedkeel.errors import InputError

CONNECT_SECONDS = 10


def spread(
    sweep: Sweep, batches: list[Batch], jobs: int | None, scheduler: Any
) -> Generator[tuple[Batch, list[Finished]], None, None]:
    """Each batch with its runs, as they finish."""
    if scheduler is None and jobs is None and joblib.effective_n_jobs(None) == 1:
        threaded = dict.fromkeys(filter(sweep.on_threads, batches))
        yield from _on_threads(sweep, list(threaded))
        batches = [batch for batch in batches if batch not in threaded]
    if not batches:
        return
    token = f"fedkeel-{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        if scheduler is not None:
            client = stack.enter_context(_client(scheduler))
            stack.enter_context(joblib.parallel_config(backend="dask", client=client))
        cluster = getattr(joblib.parallel.get_active_backend()[0], "client", None)
        if cluster is not None:
            from fedkeel.analysis.compare.cluster import held_by_workers

            stack.enter_context(held_by_workers(cluster, token, sweep))
        HELD[token] = sweep  # joblib runs the batches here when there is one worker
        stack.callback(HELD.pop, token, None)
        parallel = joblib.Parallel(jobs, return_as="generator_unordered", batch_size=1)
        given = None if cluster is not None else sweep
        yield from parallel(joblib.delayed(_carry_out)(token, batch, given) for batch in batches)


def _on_threads(sweep: Sweep, batches: list[Batch]) -> Iterator[tuple[Batch, list[Finished]]]:
    """A batch on each core. Ctrl-C reaches only this thread, which then tells the others to stop."""
    abandoned, pool = threading.Event(), ThreadPoolExecutor(CORES)
    try:
        started = {pool.submit(sweep.carry_out, batch, abandoned): batch for batch in batches}
        for future in as_completed(started):
            yield started[future], future.result()
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)


def _carry_out(token: str, batch: Batch, sweep: Sweep | None) -> tuple[Batch, list[Finished]]:
    if token not in HELD and sweep is not None:
        # A process keeps its first copy, since what it has compiled is tied to that copy's functions.
        HELD.clear()
        HELD[token] = sweep
    return batch, HELD[token].carry_out(batch)


def _client(scheduler: Any) -> contextlib.AbstractContextManager[Any]:
    try:
        import distributed
    except ImportError:
        raise InputError("a scheduler needs Dask: pip install 'fedkeel[dask]'") from None
    if isinstance(scheduler, distributed.Client):
        return contextlib.nullcontext(scheduler)
    try:
        return distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"no Dask scheduler answers at {scheduler!r} ({error}); give its address, as in tcp://HOST:8786"
        ) from None
