"""The child that `deploy.processes` starts: `python -m fedkeel.deploy.flower superlink|supernode`."""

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
from fedkeel.deploy.processes import BAD_INPUT, TURNED_AWAY
from fedkeel.deploy.site.settings import SiteSettings
from fedkeel.errors import InputError

cleanups: list[Callable[[], object]] = []


def follow_parent(settings: "queue.Queue[str]") -> None:
    """Pass on the parent's one line, and end this process when the parent lets go."""
    # Not sys.stdin, whose lock this thread would hold while the interpreter exits.
    with open(0, "rb", buffering=0, closefd=False) as parent:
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

    console = logging.getLogger("fedkeel")
    console.addHandler(logging.StreamHandler(sys.stdout))
    console.setLevel(logging.INFO)
    settings = SiteSettings.from_json(told())
    invitation = Invitation.read(Path(settings.invitation))
    try:
        node = settings.node(invitation.site, invitation.sites)
    except (InputError, OSError):
        raise
    except Exception:  # in the operator's own code; starting again would not help
        traceback.print_exc()
        return BAD_INPUT
    try:
        supernode.serve(invitation, node.answer, lambda news: print(f"{news}; the log is {node.log.path}"))
    except supernode.TurnedAway as error:
        print(f"fedkeel: {error}", file=sys.stderr)
        return TURNED_AWAY
    return 0


def main(role: str) -> int:
    settings: queue.Queue[str] = queue.Queue()
    threading.Thread(target=follow_parent, args=[settings], daemon=True).start()
    try:
        return {"superlink": run_superlink, "supernode": run_supernode}[role](settings.get)
    except (InputError, OSError) as error:
        print(f"fedkeel: {error}", file=sys.stderr)
        return BAD_INPUT


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
