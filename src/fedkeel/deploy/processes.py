"""Starting a SuperLink or a SuperNode as a child that cannot outlive its parent."""

import contextlib
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

from fedkeel.deploy.site.settings import SiteSettings

BAD_INPUT = 2  # the exit status of a child that it would not help to start again
STOP_SECONDS = 10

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
                env=None if output is None else os.environ | {"PYTHONIOENCODING": "utf-8"},
                # Ctrl-C is for the parent, which then stops its children. Windows takes the second form.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )

    def tell(self, settings: str) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(OSError):  # it has ended, as its status will show
            self.process.stdin.write(settings.encode() + b"\n")

    def said(self) -> str:
        return "" if self.output is None else self.output.read_text("utf-8", errors="replace").strip()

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
    """Keep a site running until interrupted. Returns an exit status if it cannot join."""
    while True:
        child = Child("supernode")
        try:
            child.tell(settings.to_json())
            status = child.process.wait()
        finally:
            child.stop()
        if status == BAD_INPUT:
            return BAD_INPUT
        log.warning("the site's process ended with status %d; starting it again", status)
        time.sleep(1)
