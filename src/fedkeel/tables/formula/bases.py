"""Scalings, polynomials and splines: formulaic's own transforms, given the state of the pooled rows."""

import ast
from typing import Any

import numpy as np
from formulaic import transforms
from numpy.polynomial import Polynomial

from fedkeel.tables.files import RequestError
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.moments import Moments

_BOUNDS = ("lower_bound", "upper_bound", "extrapolation")
BASES = {
    "poly": ("degree", "raw"),
    "bs": ("df", "knots", "degree", *_BOUNDS),
    "cr": ("df", "knots", *_BOUNDS),
    "cc": ("df", "knots", *_BOUNDS),
}
MAX_DEGREE = 8  # orthogonal polynomials come from moments of twice this order


def rescale(call: ast.Call, values: np.ndarray, pooled: Moments) -> np.ndarray:
    """`scale`, `center` or `standardize` with the pooled mean and deviation."""
    function = str(syntax.function_of(call))
    given = syntax.options(call, syntax.SCALINGS[function])
    centre, spread = given.get("center", True), given.get("scale", given.get("rescale", function != "center"))
    centre = pooled.mean if centre is True else float(centre)
    if spread is True:
        spread = np.sqrt(
            np.divide(pooled.about(centre, 2), pooled.count - given.get("ddof", function == "scale"))
        )
        if not spread > 0:
            raise RequestError(f"{ast.unparse(call)} is undefined: its argument is the same in every row")
    return (values - centre) / (spread or 1)


class Basis:
    """A factor that makes several columns of one number."""

    def __init__(self, code: str) -> None:
        call = syntax.tree(code)
        assert isinstance(call, ast.Call)
        self.code, self.function = code, str(syntax.function_of(call))
        self.options = syntax.options(call, BASES[self.function])
        self.argument = ast.unparse(call.args[0])
        self.degree = self.options.get("degree", 1 if self.function == "poly" else 3)
        if type(self.degree) is not int or not 1 <= self.degree <= MAX_DEGREE:
            raise RequestError(f"the degree in {code} must be a whole number from 1 to {MAX_DEGREE}")
        if self.function == "poly":
            first = 0 if self.options.get("raw") else 1
            self.suffixes = [str(index) for index in range(first, first + self.degree)]
        else:
            self._check_spline()

    def _check_spline(self) -> None:
        stated = self.function == "bs" or self.options.get("knots")
        if "df" in self.options or not stated or not {"lower_bound", "upper_bound"} <= self.options.keys():
            raise RequestError(
                f"{self.code} would take its knots or bounds from quantiles and extremes, which are "
                "patients' own values and do not leave a site. State them: "
                f"{self.function}({self.argument}, knots=[…], lower_bound=…, upper_bound=…)"
            )
        try:
            self.options["knots"] = sorted(self.options.get("knots", ()))
            points = np.array(
                [self.options["lower_bound"], *self.options["knots"], self.options["upper_bound"]], float
            )
            if not (
                np.isfinite(points).all() and points[0] < points[1:].min() and points[:-1].max() < points[-1]
            ):
                raise ValueError("the knots must lie between the bounds")
            if self.options.get("extrapolation") == "na":
                raise ValueError("widen the bounds, or use extrapolation='extend'")
            self.suffixes = list(map(str, self._spline(points)))
        except (ValueError, TypeError) as error:
            raise RequestError(f"{self.code}: {error}") from None

    @property
    def order(self) -> int:
        """The highest pooled moment of the argument that the basis needs, or 0."""
        return 2 * self.degree if self.function == "poly" and not self.options.get("raw") else 0

    def covers(self, values: np.ndarray) -> np.ndarray:
        """Which values the basis is defined at."""
        if self.options.get("extrapolation", "raise" if self.function == "bs" else None) != "raise":
            return np.ones(len(values), bool)
        return (self.options["lower_bound"] <= values) & (values <= self.options["upper_bound"])

    def columns(self, values: np.ndarray, pooled: Moments | None) -> list[np.ndarray]:
        if not len(values):
            return [values] * len(self.suffixes)
        if self.function != "poly":
            values = np.where(
                self.covers(values), values, self.options["lower_bound"]
            )  # such rows are not used
            return [np.asarray(column) for column in self._spline(values).values()]
        state = self.recurrence(pooled) if pooled and self.order else {}
        return list(np.asarray(transforms.poly(values, _state=state, **self.options)).T)

    def _spline(self, values: np.ndarray) -> Any:
        return transforms.TRANSFORMS[self.function](values, _state={}, **self.options)

    def recurrence(self, pooled: Moments) -> dict[str, list[float]]:
        """The three-term recurrence of the polynomials that are orthogonal over the pooled rows."""
        unit = pooled.deviation(0) or 1.0
        sums = np.array([pooled.about(pooled.mean, k) / unit**k for k in range(self.order + 1)])

        def total(polynomial: Polynomial) -> float:
            return float(polynomial.coef @ sums[: len(polynomial.coef)])

        z, before, current = Polynomial([0, 1]), Polynomial([0]), Polynomial([1])
        alpha, norms = [], [float(pooled.count)]
        for k in range(self.degree):
            alpha.append(total(z * current**2) / norms[k])
            before, current = current, (z - alpha[k]) * current - norms[k] / norms[k - 1] * before
            norms.append(total(current**2))
            if norms[-1] <= 1e-9 * norms[-2]:
                raise RequestError(
                    f"{self.code} needs more than {self.degree} distinct values; lower its degree"
                )
        return {
            "alpha": [pooled.mean + unit * value for value in alpha],
            "norms2": [norm * unit ** (2 * k) for k, norm in enumerate(norms)],
        }
