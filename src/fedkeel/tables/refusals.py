"""The extras of a fit that real sites have refused. The fit itself stands."""

import contextlib
from collections.abc import Iterator

from fedkeel.errors import NonFiniteReply, Refused


class Refusals(dict[str, str]):
    """The name of each extra, with the reason."""

    @contextlib.contextmanager
    def catching(self, name: str) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            self[name] = "; ".join(refusal.causes)
        except NonFiniteReply as error:
            self[name] = str(error)

    @property
    def sentences(self) -> list[str]:
        return [f"The sites refused {name}, which is left out: {reason}." for name, reason in self.items()]
