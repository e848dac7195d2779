"""A family that the rest of the code has never heard of needs only its own class."""

from dataclasses import dataclass

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import special, stats
from tables import oracles

import fedkeel as fk
from fedkeel.problems.objective import Objective
from fedkeel.problems.row_losses import RowLoss
from fedkeel.tables.families import FAMILIES
from fedkeel.tables.families.base import Family


def mills(z):
    return np.exp(stats.norm.logpdf(z) - special.log_ndtr(z))


class ProbitLoss(RowLoss):
    name = "probit"

    def mean(self, z):
        return special.ndtr(z)

    def loss(self, z, y):
        return -special.log_ndtr((2 * y - 1) * z)

    def slope(self, z, y):
        return (1 - 2 * y) * mills((2 * y - 1) * z)

    def curvature(self, z, y):
        return self.slope(z, y) * (self.slope(z, y) - z)


class Probit(Family):
    name, title, kinds, row_loss = "probit", "Probit regression", ("binary",), ProbitLoss()


@dataclass(frozen=True)
class NormalLoss(Objective):
    """The last parameter is the log of the standard deviation."""

    def count_rows(self, name, rows):
        return len(rows.outcome)

    def parts(self, x, rows):
        columns = rows.design * np.exp(-x.tree[-1])
        return columns, rows.outcome * np.exp(-x.tree[-1]) - columns @ x.tree[:-1]

    def loss(self, x, rows, weights):
        return np.mean(self.parts(x, rows)[1] ** 2) / 2 + x.tree[-1]

    def gradient(self, x, rows, weights):
        columns, z = self.parts(x, rows)
        return fk.Vector.of(np.append(-z @ columns / len(z), 1 - np.mean(z**2)))

    def loss_and_gradient(self, x, rows, weights):
        return self.loss(x, rows, weights), self.gradient(x, rows, weights)

    def hessian(self, x, rows, weights):
        columns, z = self.parts(x, rows)
        mixed = 2 * z[None] @ columns
        return np.block([[columns.T @ columns, mixed.T], [mixed, 2 * z @ z]]) / len(z)


class Normal(Family):
    name, title, kinds, row_loss = "normal", "Normal regression", ("number",), FAMILIES["gaussian"].row_loss

    def ancillary(self, levels):
        return ["log(sd)"]

    def objective(self, ridge, sparse):
        return NormalLoss()


@pytest.fixture(autouse=True)
def families(monkeypatch):
    for family in (Probit(), Normal()):
        monkeypatch.setitem(FAMILIES, family.name, family)


def test_a_link_need_not_be_canonical(tmp_path):
    table = oracles.patients()
    ours = fk.fit("binomial ~ x + group", table, "probit", "site", by_site=True, validate=True)
    pooled = sm.Probit(table["binomial"], oracles.design("x + group", table)).fit(disp=False)
    oracles.assert_same(ours, pooled)
    ours.save(tmp_path)
    np.testing.assert_allclose(fk.load(tmp_path).predict(table), pooled.predict())
    assert ours.summary().startswith("Probit regression")


def test_a_family_may_have_parameters_of_its_own():
    table = oracles.patients()
    ours = fk.fit(
        "gaussian ~ x + z", table, "normal", "site", against="gaussian ~ x", validate=True, by_site=True
    )
    pooled = sm.OLS(table["gaussian"], oracles.design("x + z", table)).fit()
    np.testing.assert_allclose(ours.params, [*pooled.params, np.log(pooled.ssr / 400) / 2])
    assert ours.bse["log(sd)"] == pytest.approx(800**-0.5)
    np.testing.assert_allclose(ours.predict(table), pooled.fittedvalues)
