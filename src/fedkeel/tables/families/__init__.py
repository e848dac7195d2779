"""The families of models. A new one is a file with a subclass of `Family`, listed here.

A generalised linear model needs its names and a `RowLoss`. One with further parameters, such as a shape or
thresholds, names them in `ancillary`, and gives a `ShapedLoss` or its own `objective`.
"""

from fedkeel.tables.families.base import Family
from fedkeel.tables.families.binomial import Binomial
from fedkeel.tables.families.cox import ProportionalHazards
from fedkeel.tables.families.gaussian import Gaussian
from fedkeel.tables.families.multinomial import Multinomial
from fedkeel.tables.families.negative_binomial import NegativeBinomial
from fedkeel.tables.families.ordinal import Ordinal
from fedkeel.tables.families.poisson import Poisson

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        Gaussian(),
        Binomial(),
        Poisson(),
        NegativeBinomial(),
        Multinomial(),
        Ordinal(),
        ProportionalHazards(),
    )
}


def family_of(name: str | None, kind: str) -> Family:
    """The family of that name, or else the first that takes this kind of outcome."""
    return FAMILIES[name] if name else next(family for family in FAMILIES.values() if kind in family.kinds)
