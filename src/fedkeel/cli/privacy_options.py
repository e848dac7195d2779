"""The flags that make a request to the sites' tables differentially private."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cyclopts import Group, Parameter

from fedkeel.errors import InputError

if TYPE_CHECKING:
    from fedkeel.privacy.accounting import Privacy


@Parameter(name="*", group=Group("Differential privacy", sort_key=15), negative="", show_default=False)
@dataclass(frozen=True, kw_only=True)
class PrivacyOptions:
    epsilon: float | None = None
    """Make the result differentially private for each row, with this epsilon."""
    delta: float | None = None
    """With this delta; 1e-6 by default."""
    bounds: tuple[str, ...] = ()
    """For that, each column's public range, as age=18:100, or its levels, as sex=F,M."""

    def privacy(self) -> "Privacy | None":
        from fedkeel.privacy.accounting import Privacy

        if self.epsilon is None and self.delta is not None:
            raise InputError("--delta needs --epsilon")
        if self.epsilon is None:
            return None
        return Privacy(epsilon=self.epsilon, delta=Privacy.delta if self.delta is None else self.delta)
