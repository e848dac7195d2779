"""What fedkeel adds to Flower's calls."""

from typing import Any

import httpx

PROCESS = "fedkeel-process"
"""From a site: a random name for its process, by which the coordinator admits only one."""
TRAFFIC = "fedkeel-traffic"
"""To the analyst: the bytes of content that each node has moved, as JSON."""


class Headers(dict[str, str]):
    """Adds itself to every request of a Flower client, and keeps the last word on the sites' traffic."""

    traffic = "{}"

    def intercept(self, context: Any, call_next: Any) -> httpx.Response:
        context.request.headers.update(self)
        response = call_next(context)
        self.traffic = response.headers.get(TRAFFIC, self.traffic)
        if response.is_closed:  # its stream refers back to it, which would keep both bodies until collected
            response.stream = httpx.ByteStream(b"")
        return response
