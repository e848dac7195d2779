"""From an agreed design with random effects to its likelihood, or to the reason that it has none."""

from dataclasses import replace

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.tables.design import Design
from fedkeel.tables.fitting.recipe import MOST_FOR_HESSIAN, TableRecipe, site_terms
from fedkeel.tables.formula.random import INTERCEPT, Grouping
from fedkeel.tables.mixed.likelihood import POINTS, MixedLikelihood
from fedkeel.tables.mixed.tasks import MOST_POINTS
from fedkeel.tables.random_effects import Layout


def mixed_likelihood(federation: Federation, recipe: TableRecipe) -> MixedLikelihood:
    design = recipe.design
    if not design.family.takes_random_effects:
        cure = "; each site already has its own baseline hazard" * design.family.has_baseline
        raise InputError(f"a {design.family.name} model takes no random effects{cure}")
    recipe = replace(recipe, variances=Layout.of(design).size)
    _check(recipe)
    return MixedLikelihood(federation, recipe, int(design.study.quadrature or POINTS))


def _check(recipe: TableRecipe) -> None:
    design, study, grouping = recipe.design, recipe.design.study, recipe.design.random
    assert grouping is not None
    if recipe.l2 or study.firth:
        raise InputError(f"random effects cannot be combined with {'--l2' if recipe.l2 else '--firth'}")
    if study.site_intercepts:
        raise InputError(
            "random effects cannot be combined with --site-intercepts; beside groups within sites, add the "
            "term site to the formula"
        )
    of_sites = set(grouping.columns) <= {"site", design.site_column}
    if of_sites and site_terms(design) and any(INTERCEPT in block for block in grouping.blocks):
        raise InputError(
            f"the term {site_terms(design)[0]} already gives each site an intercept; take it out, or keep "
            f"only random slopes, as in (0 + x | {grouping.name})"
        )
    _check_categories(design, grouping)
    if recipe.wide:
        raise InputError(f"a mixed model takes up to {MOST_FOR_HESSIAN:,} parameters, not {recipe.size:,}")
    if study.quadrature is not None:
        if study.quadrature not in range(1, MOST_POINTS + 1):
            raise InputError(f"--quadrature is a number of points from 1 to {MOST_POINTS}")
        if design.family.least_squares:
            raise InputError("a gaussian model's likelihood is exact; leave out --quadrature")
        if recipe.variances > 1 and study.quadrature > 1:
            raise InputError("several random effects take Laplace's approximation; leave out --quadrature")


def _check_categories(design: Design, grouping: Grouping) -> None:
    """A category's slopes are those of its columns in the design, which must be the ones that R would use."""
    for block in design.blocks:
        if len(block.factors) == 1 and (factor := design.factors[block.factors[0]]).category:
            for terms in grouping.blocks:
                if block.term in terms and block.reduced[0] != (INTERCEPT in terms):
                    raise InputError(
                        f"write the random slopes of the category {factor.name} as (1 + {factor.name} | "
                        f"{grouping.name}), in a model with an intercept. For one that is not correlated "
                        f"with the intercept, use I({factor.column or 'COLUMN'} == {factor.levels[-1]!r}) "
                        "in both places"
                    )
