"""Which analyses of one fit can be made together. The others are refused before any site is asked."""

from collections.abc import Mapping
from typing import Any

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.tables.formula.terms import parse_formula
from fedkeel.tables.imputation.tasks import MOST_IMPUTATIONS
from fedkeel.tables.site.weighting import ESTIMANDS
from fedkeel.tables.study import Study
from fedkeel.values import check_choice

ALONE = "ask for it in a fit of its own"
BY_WALD = "the tests of whole terms, fit.wald(), serve in its place"
NO_ERRORS = "a penalised fit has no standard errors"

APART = {
    "impute": {
        **dict.fromkeys(
            ("by_site", "validate", "test_hazards", "curves", "risk_at", "shared_baseline"), ALONE
        ),
        **dict.fromkeys(
            ("method", "checkpoint", "clients_per_round"), "Newton fits all imputations together"
        ),
        "against": BY_WALD,
        "l2": NO_ERRORS,
        "weights": "a row that stands for several would get one value for them all",
    },
    "propensity": {
        **dict.fromkeys(("validate", "curves", "risk_at", "shared_baseline"), ALONE),
        "against": BY_WALD,
        "l2": NO_ERRORS,
    },
    "effect": {"l2": NO_ERRORS},
}


def check_combinations(federation: Federation, study: Study, asked: Mapping[str, Any]) -> None:
    """`asked` holds the keywords of `fk.fit`."""
    given = {name for name, value in {**asked, "weights": study.weights}.items() if _is_given(value)}
    for first, others in APART.items():
        for second in others.keys() & given if first in given else ():
            raise InputError(f"{_flag(first)} cannot go with {_flag(second)}: {others[second]}")
    formula = parse_formula(study.formula)
    if "propensity" in given:
        if not isinstance(asked["propensity"], str):
            raise InputError('propensity is a formula for the treatment, such as "arm ~ age + sex"')
        if formula.random:
            raise InputError(
                "--propensity cannot go with random effects, whose likelihood takes a weight for a number of "
                "rows; use --errors cluster or --site-intercepts for the sites"
            )
        check_choice("estimand", asked["estimand"] or "ate", tuple(ESTIMANDS))
        if asked["errors"] == "classical":
            raise InputError("classical errors are wrong under propensity weights; leave out --errors")
    elif "estimand" in given:
        raise InputError('--estimand needs the model of treatment, such as --propensity "arm ~ age + sex"')
    for name in given & {"impute", "propensity"}:
        if formula.cluster:
            raise InputError(f"{_flag(name)} takes each row for a patient, so it cannot go with cluster(…)")
    if asked["impute"] is not None:
        _check_imputation(federation, study, asked["impute"], "propensity" in given)


def _check_imputation(federation: Federation, study: Study, count: Any, weighted: bool) -> None:
    if isinstance(count, bool) or count not in range(2, MOST_IMPUTATIONS + 1):
        raise InputError(
            f"impute is the number of imputations, from 2 to {MOST_IMPUTATIONS}, such as 20; not {count!r}"
        )
    if federation.engine and weighted:
        raise InputError(
            "real sites cannot judge --propensity with --impute, as each imputation would weigh the rows "
            "anew; use the complete rows, or --missing-as-level"
        )
    if federation.engine and not federation.secure_sums and len(getattr(federation, "hospitals", ())) > 1:
        raise InputError(
            "--impute needs secure sums among all the sites, and so at least three: its models pass among "
            "them unseen"
        )


def _is_given(value: Any) -> bool:
    return value is not None and not (isinstance(value, int | float | str | tuple) and not value)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
