"""What a fit says in words: how it ended, and what a reader of its coefficients must know."""

from __future__ import annotations

from fedkeel.tables.analyses.effects import is_spare
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.fitting.recipe import MOST_FOR_HESSIAN
from fedkeel.tables.fitting.solve import NEWTON_ROUNDS, Solution
from fedkeel.tables.flow import listing
from fedkeel.tables.formula import syntax

MOST_NAMES = 40


def message(model: Model, solution: Solution, unbounded: list[str]) -> str:
    run = solution.run
    method = type(run.method).__name__
    if solution.status == "converged":
        return f"{method} reached the pooled answer"
    if solution.status == "separated":
        family = model.design.family
        if (
            family.unbounded_ancillary
            and unbounded
            and set(unbounded) <= set(family.ancillary(model.design.outcome.levels))
        ):
            return family.unbounded_ancillary
        cause = family.separation
        firth = "Otherwise add --firth. " * family.canonical
        if model.design.random:
            return _separated_in_groups(model, unbounded)
        terms = listing(unbounded, MOST_NAMES)
        return (
            f"No finite estimate exists for {terms}: these terms {cause} for some rows "
            "(separation), so the likelihood rises for ever. Leave out a term that merely records the "
            f"outcome. {firth}Join a rare level only to one that means nearly the same, and keep "
            "confounders. For prediction, a ridge penalty with --l2 gives finite estimates, but no tests."
        )
    if solution.status == "steep":
        cure = "take a smaller --step, or leave out --method"
        if method == "Newton":
            cure = (
                "look for a term that predicts the outcome almost perfectly and leave it out, or for a far "
                "outlier and cap its column with minimum(x, limit)"
            )
        return (
            f"{method} led to a model so steep that one patient would carry the sums, and the sites held "
            f"them back: {cure}."
        )
    if solution.status == "diverged":
        cause = (
            run.message
            if run.status == "diverged"
            else "It ended further away than it began; take a smaller --step."
        )
        return f"{method} did not reach the pooled answer. {cause}"
    away = f"a Newton step would move a standardised coefficient by {solution.end.distance:.2g}"
    if model.design.random and (solution.status == "drifted" or run.rounds >= NEWTON_ROUNDS):
        cure = (
            "The rows may not determine these random effects, as where a slope's column is constant within "
            "each group, or the outcome is: use fewer random effects."
        )
    elif model.recipe.wide and not model.recipe.l2:
        cure = "So many columns may have no finite answer: add a ridge penalty with --l2."
    elif method in ("Newton", "Auto", "LBFGS") and solution.status == "drifted":
        cure = (
            "Some columns are nearly collinear, predict some outcomes almost perfectly, or have an extreme "
            "outlier: check their values for slips, or add a ridge penalty with --l2."
        )
    elif solution.status == "drifted":
        cure = "The sites' local steps drift apart: use scaffold, or leave out --method."
    else:
        cure = "Allow more --rounds" + ("." if method == "Newton" else ", or leave out --method.")
    if solution.status == "drifted":
        return f"{method} settled somewhere other than the pooled answer: {away}. {cure}"
    return f"{method} used its {run.rounds} rounds before reaching the pooled answer: {away}. {cure}"


def _separated_in_groups(model: Model, unbounded: list[str]) -> str:
    if not unbounded or model.design.family.least_squares:
        return "The outcome hardly varies within the groups, so their variance has no finite estimate."
    return (
        f"No finite estimate exists for {listing(unbounded, MOST_NAMES)}: these terms "
        f"{model.design.family.separation} for some rows (separation). Leave out a term that merely "
        "records the outcome, or join a rare level to one that means nearly the same."
        + " Without the random effects, --firth gives finite estimates."
        * model.design.family.canonical
    )


def description(model: Model, errors: str, collinear: list[str], excluded: list[str]) -> list[str]:
    design, recipe = model.design, model.recipe
    order = " < ".join(design.outcome.levels)
    about = design.family.about_outcome.format(outcome=design.outcome, events=_events(model), order=order)
    if design.trials_code:
        about = f"There are {model.totals.outcome_sum:,.10g} successes in {model.totals.weight:,.10g} trials."
    elif design.outcome.kind == "proportion":
        trials = (
            f"{design.study.weights} trials"
            if design.study.weights
            else "one trial, as no --weights give more"
        )
        about = f"The outcome {design.outcome.name} is a proportion, and each row counts as {trials}."
    sentences = [about] if about else []
    if design.family.has_baseline:
        sentences.append(
            "The sites share one baseline hazard. For that each revealed its event times, and its "
            "sums over the rows at risk at each one, from which single rows can be worked out."
            if model.shared_baseline
            else "The model is stratified by site: each has its own baseline, so the fit sends no event time."
        )
    sentences += design.notes
    aside = [flow for flow in design.sites if flow.set_aside and flow.site not in excluded]
    for reason in dict.fromkeys(flow.set_aside for flow in aside):
        names = [flow.site for flow in aside if flow.set_aside == reason]
        sentences.append(f"A site is set aside if {reason}: {listing(names, 5 * MOST_NAMES)}.")
    if excluded:
        sentences.append(f"Left out at the analyst's request: {listing(excluded, MOST_NAMES)}.")
    if lost := [name for name in collinear if not is_spare(design, name)]:
        sentences.append(f"Dropped as collinear with the other columns: {listing(lost, MOST_NAMES)}.")
    if design.study.firth:
        sentences.append(
            "The estimates have Firth's correction. Tests and intervals are Wald's, which are rough for a "
            "term that separates the outcome."
        )
    if recipe.l2:
        sentences.append(
            f"A ridge penalty of {recipe.l2:g} shrinks the standardised coefficients, but no intercept. "
            "A penalised fit has no standard errors or p-values."
        )
    elif recipe.wide:
        sentences.append(
            f"With {recipe.size:,} parameters, over {MOST_FOR_HESSIAN:,}, the Hessian is too large to send. "
            "So there are no standard errors, and collinear columns are not looked for."
        )
    elif errors == "robust" and design.cluster_code:
        (name,) = syntax.columns_in(design.cluster_code)
        sentences.append(
            f"Standard errors are robust, with the rows of each {name} at a site as one cluster."
        )
    elif errors == "robust":
        sentences.append("Standard errors are robust (sandwich, HC0).")
    elif errors == "cluster":
        sites = model.totals.sites
        sentences.append(f"Standard errors are clustered by site, with t on {sites - 1} degrees of freedom.")
    return sentences


def _events(model: Model) -> str:
    count = f"{model.totals.outcome_sum:,.10g}"
    return (
        f"rows of total weight {count}"
        if model.design.study.weights or model.design.weighting
        else f"{count} rows"
    )
