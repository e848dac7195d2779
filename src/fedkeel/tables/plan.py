"""All that the sites must agree on before a fit: its design, and those of its weights, effect and gaps."""

from dataclasses import replace
from typing import NamedTuple

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.tables.agree.agreement import Agreeing, agree
from fedkeel.tables.agree.gaps import Gaps, agree_gaps
from fedkeel.tables.analyses.effects import Effect, compared
from fedkeel.tables.analyses.propensity import agree_treatment
from fedkeel.tables.analyses.standardised import Compared
from fedkeel.tables.design import Design
from fedkeel.tables.formula import syntax
from fedkeel.tables.study import Study


class Plan(NamedTuple):
    design: Design
    of_treatment: Design | None
    compared: Compared | None
    gaps: Gaps | None


def prepared(
    federation: Federation, study: Study, propensity: str | None, impute: bool
) -> tuple[Study, Gaps | None]:
    """The study with the rows that the weights need, and with a stand-in for each value to impute."""
    study = replace(study, common_with=(*study.common_with, *filter(None, [propensity])))
    gaps = agree_gaps(federation, study) if impute else None
    return gaps.study if gaps else study, gaps


def planned(
    federation: Federation,
    study: Study,
    effect: Effect | None,
    propensity: str | None,
    impute: bool,
    agree: Agreeing = agree,
) -> Plan:
    """With `agree=drafted` the designs have no moments, and nothing is spent."""
    study, gaps = prepared(federation, study, propensity, impute)
    design = agree(federation, study)
    levels = None if effect is None else compared(federation, design, effect)
    if not propensity:
        return Plan(design, None, levels, gaps)
    of_treatment = agree_treatment(federation, design, propensity, agree)
    if of_treatment.rows_withheld > design.rows_withheld and not design.site_term:
        design = replace(design, sites=of_treatment.sites)  # the weighted fit lacks those rows too
    column = syntax.column_of(syntax.tree(of_treatment.outcome_code))
    if design.study.own_intercepts:
        if levels:
            raise InputError(
                "--effect cannot go with both --propensity and --site-intercepts at real sites, where the "
                "errors of the sites' own intercepts cannot allow for the weights; leave out one of them"
            )
    elif column and not levels and not design.family.has_baseline:  # the effect is what weights are for
        levels = Compared(column, of_treatment.outcome.levels)
    return Plan(design, of_treatment, levels, gaps)
