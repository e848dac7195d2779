"""The child that `deploy.processes` starts: `python -m fedkeel.deploy.flower superlink|supernode`."""

import io
import json
import logging
import os
import queue
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from fedkeel.deploy.credentials import Invitation
from fedkeel.deploy.processes import BAD_INPUT
from fedkeel.deploy.site.claim import claimed
from fedkeel.deploy.site.settings import SiteSettings
from fedkeel.errors import InputError

cleanups: list[Callable[[], object]] = []


def private_input() -> int:
    """Move the parent's pipe to a descriptor that only this module knows, and leave standard input empty.

    On Windows a library that looks at standard input as it loads, as NumPy's and SciPy's do, would wait
    for the thread that is reading from it.
    """
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return pipe


def follow_parent(pipe: int, settings: "queue.Queue[str]") -> None:
    """Pass on the parent's one line, and end this process when the parent lets go."""
    with open(pipe, "rb", buffering=0) as parent:
        for line in parent:
            settings.put(line.decode())
    for cleanup in cleanups:
        cleanup()
    os._exit(0)


def run_superlink(told: Callable[[], str]) -> int:
    from fedkeel.deploy.flower import superlink

    settings = json.loads(told())
    cleanups.append(lambda: shutil.rmtree(settings["scratch"], ignore_errors=True))
    superlink.serve(Path(settings["federation"]))
    return 0


def run_supernode(told: Callable[[], str]) -> int:
    import fedkeel.deploy.site.node  # noqa: F401  (JAX loads while the SuperLink starts)
    from fedkeel.deploy.flower import supernode
    from fedkeel.deploy.site import allocator
    from fedkeel.exchange.ledger import payload_bytes

    console = logging.getLogger("fedkeel")
    console.addHandler(logging.StreamHandler(sys.stdout))
    console.setLevel(logging.INFO)
    settings = SiteSettings.from_json(told())
    invitation = Invitation.read(Path(settings.invitation))
    with claimed(Path(settings.folder)):
        if settings.train:
            allocator.suit()
        try:
            node = settings.node(invitation.site, invitation.sites)
        except (InputError, OSError):
            raise
        except Exception:  # in the operator's own code; starting again would not help
            traceback.print_exc()
            return BAD_INPUT
        if settings.train:
            allocator.suit(payload_bytes([problem.start for problem in node.data.sources.values()]))

        def ready(news: str) -> None:
            console.info("%s; the log is %s", news, node.log.path)

        supernode.SuperNode(invitation, node.respond, ready).serve()


def main(role: str) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a console that lacks a letter must not end the site
            stream.reconfigure(errors="backslashreplace")
    settings: queue.Queue[str] = queue.Queue()
    threading.Thread(target=follow_parent, args=[private_input(), settings], daemon=True).start()
    try:
        return {"superlink": run_superlink, "supernode": run_supernode}[role](settings.get)
    except (InputError, OSError) as error:
        print(f"fedkeel: {error}", file=sys.stderr)
        return BAD_INPUT


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
