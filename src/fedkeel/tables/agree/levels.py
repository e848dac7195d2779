"""One type and one list of levels for each variable, from the nodes' surveys."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fedkeel.errors import InputError
from fedkeel.tables.files.cells import to_number
from fedkeel.tables.flow import NOTABLE_SITE, listing, some_of
from fedkeel.tables.formula.terms import Factor
from fedkeel.tables.site.columns import MAX_LEVELS
from fedkeel.tables.site.evaluate import are_typos
from fedkeel.tables.site.facts import FEW_LEVELS, Facts
from fedkeel.tables.site.keys import in_order, key_of, plain_label, told_apart
from fedkeel.tables.site.survey import IDENTIFIER
from fedkeel.tables.study import Study

_PUNCTUATION = re.compile(r"""[_'‘’ʼ"“”„()?*]|[.,](?!\d)|[;:!。]+$|(?<=[^\W\d])[-‐–—−/](?=\w)""")
# Classes that are joined, as in I/II or A-B, are not the class III or AB.
_CLASS = re.compile(r"(?<![\w'’])([ivx]+|[^\W\d]) ?[-‐–—−/_] ?([ivx]+[a-c]?|\w)\b", re.IGNORECASE)


class IdentifierError(InputError):
    """A category has nearly as many levels as rows."""


def disputed_type(name: str, facts: Facts) -> bool | None:
    """None if the nodes agree on the variable's type; otherwise whether it is to be a category."""
    if not facts.is_disputed:
        return None
    if are_typos(facts.texts.total(), facts.numbers.total(), FEW_LEVELS * facts.traits["measured"]):
        return not facts.texts
    if not facts.traits["mixed"]:
        codes = in_order([value for value in facts.codes if not math.isnan(to_number(value))])
        words = sorted(level for level in facts.levels if math.isnan(to_number(level)))
        raise InputError(
            f"column {name} holds numbers{f' ({listing(codes)})' if codes else ''} at "
            f"{some_of(facts.numbers)} but text{f' ({listing(words)})' if words else ''} at "
            f"{some_of(facts.texts, 'others')}. If they mean the same, say so with --recode {name}:OLD=NEW"
        )
    return True


def pooled_levels(factor: Factor, facts: Facts, study: Study, notes: list[str]) -> tuple[str, ...]:
    """The levels of a category in the pooled table's order, each spelled as most nodes spell it."""
    exact, name = study.keeps_case(factor.column or ""), factor.column or factor.name
    apart = set(facts.apart) | (told_apart(facts.levels) if factor.column == "site" else set())

    def key(label: str) -> str:
        return key_of(label, exact, apart)

    votes: dict[str, Counter[str]] = {}
    for label, nodes in facts.votes.items():
        votes.setdefault(key(label), Counter())[plain_label(label, apart)] += nodes
    spelled = {key: counter.most_common(1)[0][0] for key, counter in votes.items()}
    varied = [" and ".join(sorted(counter)) for counter in votes.values() if len(counter) > 1]
    notes += [f"In {factor.name}, {spellings} were read as one level" for spellings in varied[:5]]
    notes += kept_apart(factor.name, list(spelled.values()))
    if len(spelled) > MAX_LEVELS:
        raise InputError(f"{name} has {len(spelled):,} levels, and the limit is {MAX_LEVELS:,}. {IDENTIFIER}")
    if is_identifier(len(spelled), facts) and not study.accepts(name):
        raise IdentifierError(
            f"{name} has {len(spelled):,} different values in {facts.rows:,} rows. {IDENTIFIER}"
        )
    if factor.levels:
        stated = set(map(key, factor.levels))
        if extra := [label for key, label in spelled.items() if key not in stated]:
            raise InputError(f"{factor.name} does not list {listing(extra)}. List every level")
        return factor.levels
    if facts.places and not facts.traits["undeclared"]:
        return tuple(facts.in_declared_order(in_order(list(spelled.values())), key))
    numbers = [to_number(label) for label in spelled.values()]
    if not apart and all(map(math.isfinite, numbers)) and not all(number.is_integer() for number in numbers):
        return tuple(map(repr, sorted(numbers)))  # 0.5 and 1.0, as formulaic names a column of decimals
    if varied and any(2 * votes[key][label] <= facts.nodes.total() for key, label in spelled.items()):
        # Capitals sort first, so a spelling that won by chance would choose the reference or the event.
        return tuple(spelled[key] for key in in_order(list(spelled)))
    return tuple(in_order(list(spelled.values())))


def is_identifier(levels: int, facts: Facts) -> bool:
    """Whether nearly every row has a level of its own, over all sites or within each."""
    rows = facts.rows
    return levels > max(FEW_LEVELS, rows / 2) or levels == rows > 8 or facts.traits["identifier"] > rows / 2


def kept_apart(name: str, labels: Sequence[str]) -> list[str]:
    """Notes on levels that are so alike that they may be slips."""
    codes = ([label for label in labels if key_of(label) == key] for key in sorted(told_apart(labels))[:5])
    return [
        f"In {name}, {listing(sorted(alike))} {how}, and were read as different levels"
        for how, found in (("differ only in punctuation", look_alike(labels)), ("spell one number", codes))
        for alike in found
    ]


def look_alike(labels: Iterable[str]) -> list[list[str]]:
    """A few sets of labels that differ only in punctuation, as non-smoker and non smoker do. A+ is not A-."""
    groups: dict[str, list[str]] = {}
    for label in itertools.filterfalse(_CLASS.search, labels):
        groups.setdefault(_PUNCTUATION.sub("", key_of(label)), []).append(label)
    return [sorted(group) for group in groups.values() if len(set(map(key_of, group))) > 1][:5]


def find_level(level: str, levels: tuple[str, ...], what: str) -> str:
    """The agreed spelling of a level that the analyst named."""
    found = [label for label in levels if label == level] or [x for x in levels if key_of(x) == key_of(level)]
    if not found:
        raise InputError(f"{what}: no row has the level {level}; the levels are {listing(levels, 12)}")
    if len(found) > 1:
        raise InputError(f"{what}: {level} could be {listing(found)}; spell it exactly, in quotes")
    return found[0]


def value_pairs(facts: Facts) -> dict[frozenset[str], tuple[str, Counter[str]]]:
    """Where no site has more than two values: each pair of values, as text, with its rows by site."""
    pairs: dict[frozenset[str], tuple[str, Counter[str]]] = {}
    for (site, *pair), rows in () if facts.uncoded or facts.wide else facts.pairs.items():
        pairs.setdefault(frozenset(map(key_of, pair)), ("/".join(in_order(pair)), Counter()))[1][site] += rows
    return pairs


def codings_in_words(facts: Facts) -> str:
    codings = enumerate(value_pairs(facts).values())
    return listing(
        [f"{pair} at {some_of(sites, 'others' if i else 'some sites')}" for i, (pair, sites) in codings]
    )


def check_coding(factor: Factor, facts: Facts, study: Study, notes: list[str]) -> None:
    """Refuse a predictor that sites code in two ways, such as 0/1 and 1/2, or M/F and male/female."""
    name = factor.column
    pairs = [pair for pair, (_, rows) in value_pairs(facts).items() if rows.total() >= NOTABLE_SITE]
    for a, b in itertools.combinations(pairs, 2) if name and not study.accepts(name) else ():
        numeric = [not math.isnan(to_number(min(pair))) for pair in (a, b)]
        initials = not any(numeric) and {key[0] for key in a} == {key[0] for key in b}
        if {a, b} == {frozenset("01"), frozenset("12")} or (
            not a & b and (initials or numeric[0] != numeric[1])
        ):
            raise InputError(
                f"column {name} is coded {codings_in_words(facts)}. If these mean the same, say so with "
                f"--recode {name}@SITE:OLD=NEW,OLD=NEW; if they do not, add --accept {name}"
            )
        if not a & b:
            notes.append(f"{name} is {codings_in_words(facts)}; these were read as different values")
            return


def agree_factor(factor: Factor, facts: Facts, study: Study, notes: list[str]) -> Factor:
    """The factor with its agreed levels and reference, if it is a category."""
    if not facts.levels:
        return factor
    levels = pooled_levels(factor, facts, study, notes)
    reference = levels[0] if factor.reference is None else find_level(factor.reference, levels, factor.name)
    return replace(factor, category=True, levels=levels, reference=reference)
