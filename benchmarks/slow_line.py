"""One exchange over a throttled line on loopback, beside the time that its bytes need.

    python benchmarks/slow_line.py [MEGABYTES [MEGABITS_PER_SECOND]]

The site's line is the slow one. Its reply is as large as the request.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from deploy.lines import Echo, Hub, until


def main(megabytes=6.0, megabits=2.0):
    size, rate = int(megabytes * 1e6), megabits * 1e6 / 8
    with tempfile.TemporaryDirectory() as folder:
        hub = Hub(Path(folder), ["york"])
        try:
            with Echo(hub, "york", rate) as site, hub.session() as session:
                until(lambda: site.joins)
                for _ in range(3):
                    body, began = random.randbytes(size), time.monotonic()
                    assert session.call("request", ["york"], body).bodies["york"] == body[::-1]
                    took, needed = time.monotonic() - began, 2 * size / rate
                    print(f"{took:.1f} s where {needed:.1f} s are needed: {took / needed:.2f}×", flush=True)
        finally:
            hub.link.stop()


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
