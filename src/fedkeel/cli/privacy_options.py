"""The flags that make a fit, a description or training differentially private."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from cyclopts import Group, Parameter

import fedkeel
from fedkeel.errors import InputError

if TYPE_CHECKING:
    from fedkeel.privacy.accounting import Privacy


_flags = Parameter(
    name="*", group=Group("Differential privacy", sort_key=15), negative="", show_default=False
)


@dataclass(frozen=True, kw_only=True)
class _Budget:
    epsilon: float | None = None
    """Make the result differentially private, with this epsilon."""
    delta: float | None = None
    """With this delta; 1e-6 by default."""

    def _privacy(self, **more: Any) -> "Privacy | None":
        terms = {name: value for name, value in {"delta": self.delta, **more}.items() if value is not None}
        if self.epsilon is None and terms:
            raise InputError(f"--{next(iter(terms))} needs --epsilon")
        return None if self.epsilon is None else fedkeel.Privacy(epsilon=self.epsilon, **terms)


@_flags
@dataclass(frozen=True, kw_only=True)
class PrivacyOptions(_Budget):
    bounds: tuple[str, ...] = ()
    """For that, each column's public range, as age=18:100, or its levels, as sex=F,M."""

    def privacy(self) -> "Privacy | None":
        return self._privacy()


@_flags
@dataclass(frozen=True, kw_only=True)
class TrainingPrivacyOptions(_Budget):
    unit: Literal["row", "client"] | None = None
    """What it protects: a row (the default), or in a simulation a whole client."""

    def privacy(self) -> "Privacy | None":
        return self._privacy(unit=self.unit)
