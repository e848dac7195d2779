"""What the coordinator needs of a network."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class Transport(Protocol):
    """Carries bytes to named sites and back. It may lose, delay, repeat and reorder them."""

    @property
    def names(self) -> Sequence[str]:
        """Every site of the federation, connected or not, in a fixed order."""

    def connections(self) -> Mapping[str, object]:
        """The sites now connected, each with a value that changes when what was sent to it may be lost."""

    def send(self, payloads: Mapping[str, bytes]) -> None: ...

    def receive(self) -> list[tuple[str, bytes]]:
        """What has arrived, and from whom. Waits about a second if nothing has."""

    def close(self) -> None: ...
