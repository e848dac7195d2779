"""The outcome that the sites agree on: its kind, its levels, and which of them is the event."""

import itertools
import math
import re

from fedkeel.errors import InputError
from fedkeel.tables.agree.levels import codings_in_words, find_level, pooled_levels, value_pairs
from fedkeel.tables.counts import ALL_SITES, parted, summed
from fedkeel.tables.design import Outcome
from fedkeel.tables.families import FAMILIES
from fedkeel.tables.files.cells import to_number
from fedkeel.tables.flow import listing, some_of
from fedkeel.tables.formula.terms import Formula
from fedkeel.tables.site.facts import LEAST_CLASS, Facts
from fedkeel.tables.site.keys import in_order, key_of
from fedkeel.tables.study import Study

MOST_ORDERED = 100
_HAPPENED = {"1", "t", "yes", "y", "event", "dead", "death", "died", "deceased"}
_CENSORED = {"0", "f", "no", "n", "noevent", "censored", "alive", "living", "survived"}


def agree_outcome(formula: Formula, facts: Facts, study: Study, notes: list[str]) -> Outcome:
    factor, family = formula.outcome, study.family
    name, kinds = factor.name, FAMILIES[family].kinds if family else ()
    if ("survival" in kinds) != bool(formula.time) and family is not None:
        raise InputError("--family cox and an outcome written Surv(time, event) go only with each other")
    if formula.trials:
        if family and "proportion" not in kinds:
            raise InputError(f"cbind(successes, failures) is a binomial outcome; leave out --family {family}")
        return Outcome("proportion", name)
    categorical = bool(facts.levels)
    if "number" in kinds:
        if categorical:
            raise InputError(f"--family {family} needs a number as its outcome, and {name} is a category")
        return Outcome("number", name)
    if categorical:
        values = pooled_levels(factor, facts, study, notes)
    elif not facts.uncoded:
        values = tuple(in_order(list({key_of(value): value for value in facts.codes}.values())))
    else:
        values = ()
    if not (categorical or formula.time or "levels" in kinds) and study.event is None:
        # Two fractions are no codes for an event and its absence.
        numbers = [to_number(value) for value in values]
        fractions = len(values) > 1 and any(number % 1 > 0 for number in numbers)
        if "proportion" in kinds and (fractions or not values) and all(0 <= n <= 1 for n in numbers):
            return Outcome("proportion", name)
        if fractions and not kinds:
            return Outcome("number", name)
    if factor.reference is not None:
        first = find_level(factor.reference, values, name)
        values = (first, *(value for value in values if value != first))
    if "levels" in kinds and len(values) > 1:
        if FAMILIES[str(family)].has_thresholds:
            _check_order(formula, facts, values)
        return Outcome("levels", name, values)
    if formula.time and len(values) == 1:
        return Outcome("survival", name, values, _only_status(values[0], name, study))
    if len(values) == 1:
        raise InputError(f"the outcome {name} is {values[0]} in every row, so there is nothing to fit")
    if len(values) == 2:
        event = _event(values, formula, study)
        other = values[0] if event == values[1] else values[1]
        return Outcome("survival" if formula.time else "binary", name, (other, event), event)

    two_valued = bool(formula.time) or "binary" in kinds
    if len(value_pairs(facts)) > 1 or (
        value_pairs(facts) and len(values) > 2 and (two_valued or not categorical)
    ):
        raise InputError(
            f"the outcome {name} has the values {listing(values)}: "
            f"it is coded {codings_in_words(facts)}{_single_values(facts)}. "
            "If those mean the same, give every site the same two values with "
            f"--recode {name}@SITE:OLD=NEW,OLD=NEW"
            + ("" if two_valued else ", or name the --family if it really has more than two")
        )
    if two_valued:
        wide = [site for site in (*facts.wide, *facts.uncoded) if site != ALL_SITES]
        raise InputError(
            f"the outcome {name} must have two values, and has {listing(values) or 'others'}"
            f"{f' (see {listing(wide)})' if wide else ''}. "
            f"Say which value is the event, as in I({name} == VALUE)"
            + (
                ". Every other row is then censored, so a competing event, such as a transplant, "
                "ends follow-up, and a curve of such data overstates the risk"
                if formula.time
                else ""
            )
            + ". Use --missing only for a code that means unknown"
        )
    if not categorical:
        if study.event is not None:
            raise InputError(f"--event needs an outcome with two values, and {name} has more")
        return Outcome("number", name)
    totals = summed((key_of(level), rows) for level, rows in facts.levels.items())
    if rare := [value for value in values if totals[key_of(value)] < LEAST_CLASS]:
        raise InputError(
            f"the outcome {name} has the values {listing(values)}, "
            f"and fewer than {LEAST_CLASS} rows have {listing(rare)}. "
            "If that is a slip, correct it with --recode; if it is a real class, ask for --family multinomial"
        )
    return Outcome("levels", name, values)


def _check_order(formula: Formula, facts: Facts, values: tuple[str, ...]) -> None:
    """The alphabet's order of mild, moderate, none and severe would give a wrong model without a sign."""
    name, declared = formula.outcome.name, facts.places and not facts.traits["undeclared"]
    if formula.outcome.reference is not None:
        raise InputError(f"{name}: an ordinal outcome has no reference level; list its levels in their order")
    if len(values) > MOST_ORDERED:
        raise InputError(
            f"{name} has {len(values):,} levels, and an ordinal model takes up to {MOST_ORDERED}; "
            "use --family gaussian for a measurement"
        )
    leading = [to_number(re.split(r"[^-\d.]|(?<=\d)-", value)[0]) for value in values]  # as in 1_mild
    if not (formula.outcome.levels or declared or all(a < b for a, b in itertools.pairwise(leading))):
        column = formula.outcome.column or "COLUMN"
        raise InputError(
            f"the order of the levels of {name} is not known. Write the outcome as "
            f"C({column}, levels={list(values)}), with the levels put in order from lowest to highest"
        )


def _event(values: tuple[str, ...], formula: Formula, study: Study) -> str:
    """The second level, as in R, unless the first says yes. A survival status goes by its words."""
    if study.event is not None:
        return find_level(study.event, values, "--event")
    first, second = map(key_of, values)
    if formula.outcome.reference is not None or not math.isnan(to_number(first) + to_number(second)):
        return values[1]
    if not formula.time:
        return values[0] if first in ("yes", "y") else values[1]
    lead = (first in _HAPPENED) + (second in _CENSORED) - (second in _HAPPENED) - (first in _CENSORED)
    if not lead:
        raise InputError(
            f"the status {formula.outcome.name} is {values[0]} or {values[1]}. "
            "Say which is the event, and not a censored row, with --event"
        )
    return values[lead < 0]


def _single_values(facts: Facts) -> str:
    single = [
        f"{min(own)} at {some_of([node])}" for node, own in parted(facts.values).items() if len(own) == 1
    ]
    return f", and only {listing(single)}" if single else ""


def _only_status(value: str, name: str, study: Study) -> str:
    """The event, where every row has the same survival status."""
    events = {"2", *_HAPPENED} if study.event is None else {key_of(study.event)}
    if key_of(value) not in events:
        raise InputError(
            f"there are no events at any site: {name} is {value} in every row. "
            "Use --event only if that value means the event, and not a censored row"
        )
    return value
