"""One type and one list of levels for each variable, from the nodes' surveys."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fedkeel.errors import InputError
from fedkeel.tables.files.cells import to_number
from fedkeel.tables.flow import NOTABLE_SITE, listing
from fedkeel.tables.formula.terms import Factor
from fedkeel.tables.site.columns import MAX_LEVELS
from fedkeel.tables.site.evaluate import are_typos
from fedkeel.tables.site.keys import declared_order, in_order, key_of, plain_label, told_apart
from fedkeel.tables.site.survey import FEW_LEVELS, IDENTIFIER, Facts
from fedkeel.tables.study import Study

ByNode = Mapping[str, Facts]

_PUNCTUATION = re.compile(r"""[_'‘’ʼ"“”„()?*]|[.,](?!\d)|[;:!。]+$|(?<=[^\W\d])[-‐–—−/](?=\w)""")
# Classes that are joined, as in I/II or A-B, are not the class III or AB.
_CLASS = re.compile(r"(?<![\w'’])([ivx]+|[^\W\d]) ?[-‐–—−/_] ?([ivx]+[a-c]?|\w)\b", re.IGNORECASE)


class IdentifierError(InputError):
    """A category has nearly as many levels as rows."""


def disputed_type(name: str, facts: ByNode) -> bool | None:
    """None if the nodes agree on the variable's type; otherwise whether it is to be a category."""
    if all(part.levels for part in facts.values()) or not any(
        part.texts or part.levels for part in facts.values()
    ):
        return None
    texts, numbers = sum(part.texts for part in facts.values()), sum(part.numbers for part in facts.values())
    if not texts:
        return True
    if are_typos(texts, numbers, FEW_LEVELS * any(part.measured for part in facts.values())):
        return False
    if not any(part.texts and part.numbers for part in facts.values()):
        worded = {node: part.levels or {} for node, part in facts.items() if part.texts}
        numeric = [node for node in facts if node not in worded]
        codes = {value for node in numeric if (coding := facts[node].coding) for value in coding.values}
        words = sorted({level for levels in worded.values() for level in levels})
        raise InputError(
            f"column {name} holds numbers{f' ({listing(in_order(list(codes)))})' if codes else ''} at "
            f"{listing(numeric)} but text ({listing(words)}) "
            f"at {listing(list(worded))}. If they mean the same, say so with --recode {name}:OLD=NEW"
        )
    return True


def pooled_levels(factor: Factor, facts: ByNode, study: Study, notes: list[str]) -> tuple[str, ...]:
    """The levels of a category in the pooled table's order, each spelled as most nodes spell it."""
    exact, name = study.keeps_case(factor.column or ""), factor.column or factor.name
    apart = {number for part in facts.values() for number in part.apart}
    if factor.column == "site":
        apart |= told_apart(label for part in facts.values() for label in part.levels or ())

    def key(label: str) -> str:
        return key_of(label, exact, apart)

    votes: dict[str, Counter[str]] = {}
    for part in facts.values():
        for label in part.levels or ():
            votes.setdefault(key(label), Counter())[plain_label(label, apart)] += 1
    spelled = {key: counter.most_common(1)[0][0] for key, counter in votes.items()}
    varied = [" and ".join(sorted(counter)) for counter in votes.values() if len(counter) > 1]
    notes += [f"In {factor.name}, {spellings} were read as one level" for spellings in varied[:5]]
    notes += kept_apart(factor.name, list(spelled.values()))
    rows = sum(part.rows for part in facts.values())
    if len(spelled) > MAX_LEVELS:
        raise InputError(f"{name} has {len(spelled):,} levels, and the limit is {MAX_LEVELS:,}. {IDENTIFIER}")
    many = len(spelled) > max(FEW_LEVELS, rows / 2) or len(spelled) == rows > 8
    numbered_apart = sum(part.rows for part in facts.values() if part.is_identifier) > rows / 2
    if (many or numbered_apart) and not study.accepts(name):
        raise IdentifierError(f"{name} has {len(spelled):,} different values in {rows:,} rows. {IDENTIFIER}")
    if factor.levels:
        stated = set(map(key, factor.levels))
        if extra := [label for key, label in spelled.items() if key not in stated]:
            raise InputError(f"{factor.name} does not list {listing(extra)}. List every level")
        return factor.levels
    if all(part.places for part in facts.values()):
        declared = [{key(label): place for label, place in (p.places or {}).items()} for p in facts.values()]
        keys = list(map(key, in_order(list(spelled.values()))))
        return tuple(spelled[found] for found in declared_order(keys, declared))
    numbers = [to_number(label) for label in spelled.values()]
    if not apart and all(map(math.isfinite, numbers)) and not all(number.is_integer() for number in numbers):
        return tuple(map(repr, sorted(numbers)))  # 0.5 and 1.0, as formulaic names a column of decimals
    if varied and any(2 * votes[key][label] <= len(facts) for key, label in spelled.items()):
        # Capitals sort first, so a spelling that won by chance would choose the reference or the event.
        return tuple(spelled[key] for key in in_order(list(spelled)))
    return tuple(in_order(list(spelled.values())))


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


def value_pairs(facts: ByNode) -> dict[frozenset[str], tuple[str, list[str]]]:
    """Where no site has more than two values: each pair of values, as text, with the sites that have it."""
    codings = [part.coding for part in facts.values()]
    pairs: dict[frozenset[str], tuple[str, list[str]]] = {}
    if all(coding and not coding.wide for coding in codings):
        for site, pair in (item for coding in codings if coding for item in coding.pairs.items()):
            pairs.setdefault(frozenset(map(key_of, pair)), ("/".join(in_order(pair)), []))[1].append(site)
    return pairs


def codings_in_words(facts: ByNode) -> str:
    return listing([f"{pair} at {listing(sites)}" for pair, sites in value_pairs(facts).values()])


def check_coding(
    factor: Factor, facts: ByNode, sizes: Mapping[str, int], study: Study, notes: list[str]
) -> None:
    """Refuse a predictor that sites code in two ways, such as 0/1 and 1/2, or M/F and male/female."""
    name = factor.column
    pairs = [
        pair
        for pair, (_, sites) in value_pairs(facts).items()
        if sum(sizes[site] for site in sites) >= NOTABLE_SITE
    ]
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


def agree_factor(factor: Factor, facts: ByNode, study: Study, notes: list[str]) -> Factor:
    """The factor with its agreed levels and reference, if it is a category."""
    if not any(part.levels for part in facts.values()):
        return factor
    levels = pooled_levels(factor, facts, study, notes)
    reference = levels[0] if factor.reference is None else find_level(factor.reference, levels, factor.name)
    return replace(factor, category=True, levels=levels, reference=reference)
