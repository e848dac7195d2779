"""Telling how far a message has come, once it has taken long enough for anyone to wonder."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

EVERY_SECONDS = 10.0

log = logging.getLogger("fedkeel")


class Transfer(NamedTuple):
    """In bytes."""

    done: int
    total: int


class Progress:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._since = clock, clock()
        self._shown = ""

    def show(self, transfers: Mapping[str, Transfer]) -> None:
        if self._clock() - self._since < EVERY_SECONDS:
            return
        text = "; ".join(
            f"{what}: {done / 1e6:.1f} of {total / 1e6:.1f} MB"
            for what, (done, total) in transfers.items()
            if 1e5 < done < total
        )
        if text not in ("", self._shown):
            log.warning(text)
            self._since, self._shown = self._clock(), text
