"""Starting a SuperLink or a SuperNode as a child that cannot outlive its parent."""

import contextlib
import logging
import subprocess
import sys
import time
from pathlib import Path

from fedkeel.deploy.site.settings import SiteSettings

BAD_INPUT, TURNED_AWAY = 2, 4  # exit statuses of a child
STOP_SECONDS = 10
REJOIN_SECONDS = 60

log = logging.getLogger("fedkeel")


class Child:
    """It loads its libraries at once, starts work when told its settings, and ends when its input closes.

    The system closes that input however the parent ends, so even `kill -9` leaves nothing behind.
    """

    def __init__(self, role: str, output: Path | None = None) -> None:
        self.output = output
        with contextlib.ExitStack() as stack:
            sink = None if output is None else stack.enter_context(output.open("wb"))
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "fedkeel.deploy.flower", role],
                stdin=subprocess.PIPE,
                stdout=sink,
                stderr=sink,
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for the parent, which then stops its children
            )

    def tell(self, settings: str) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # it has ended, as its status will show
            self.process.stdin.write(settings.encode() + b"\n")

    def said(self) -> str:
        return "" if self.output is None else self.output.read_text(errors="replace").strip()

    def dismiss(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()

    def stop(self) -> None:
        self.dismiss()
        try:
            self.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def stay_joined(settings: SiteSettings) -> int:
    """Keep a site connected until interrupted. Returns an exit status if it cannot join.

    Flower's SuperNode ends when a restarted SuperLink no longer knows it, so it is started again.
    """
    # A first refusal is final; a later one may be a stale connection.
    refused_since: float | None = float("-inf")
    while True:
        child = Child("supernode")
        try:
            child.tell(settings.to_json())
            status = child.process.wait()
        finally:
            child.stop()
        refused_since = (refused_since or time.monotonic()) if status == TURNED_AWAY else None
        if status == BAD_INPUT or (refused_since and time.monotonic() - refused_since > REJOIN_SECONDS):
            return BAD_INPUT
        log.warning("the connection ended; joining again")
        time.sleep(1)
