"""Telling from the history that a run has become unstable."""

from fedkeel.driver.history import Row
from fedkeel.engines.engine import Engine

GROWTH = 1e6


class Watch:
    """Reads the rows in order. Its verdict depends on them alone, so a resumed run can replay them."""

    def __init__(self, engine: Engine) -> None:
        self.first_move = 0.0

    def alarm(self, row: Row) -> str | None:
        """The cause of a divergence that this row shows, if any."""
        self.first_move = self.first_move or row["move"]
        if row["move"] > GROWTH * self.first_move:
            return "the server's moves have grown a millionfold; take a smaller step or fewer local steps"
        return None
