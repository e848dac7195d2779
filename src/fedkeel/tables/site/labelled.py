"""A column whose codes have labels. It is a category by its labels, and a number by its codes."""

import math
from dataclasses import replace

import numpy as np

from fedkeel.tables.files.cells import tidy, to_number
from fedkeel.tables.files.sheet import Labelled
from fedkeel.tables.site.columns import Column, Levels, Rules, apply_rules, parse, settle
from fedkeel.tables.site.keys import key_of


def has_words(column: Labelled) -> bool:
    """Labels that all spell numbers are the values themselves, as where a factor of doses was exported."""
    return any(math.isnan(to_number(tidy(label))) for label in column.labels.values())


def prepare_labelled(column: Labelled, rules: Rules, exact: bool) -> tuple[Column, list[np.ndarray]]:
    """The column after rules that name its labels or its codes, and the rows that each changed."""
    labels = {key_of(tidy(code), True): tidy(label) for code, label in column.labels.items()}
    named = {key_of(label, exact) for label in labels.values()}
    by_label = [key_of(old, exact) in named for old, _, _ in rules]

    def only(kind: bool, free: np.ndarray | bool) -> Rules:
        both = zip(rules, by_label, strict=True)
        return [
            (old, new, rows & free) if own == kind else (old, None, False) for (old, new, rows), own in both
        ]

    coded, changed = apply_rules(parse(column.codes, lambda _: ".", True), only(False, True))
    written = {new for (_, new, _), hit in zip(rules, changed, strict=True) if new and hit.any()}
    found = coded.as_levels()
    keys = [key_of(label, True) for label in found.labels]
    unlabelled = {found.labels[i] for i in np.flatnonzero(found.counts()) if keys[i] not in labels}
    levels, relabelled = apply_rules(
        _with_labels(found, keys, labels, exact), only(True, ~np.any(changed, axis=0))
    )
    changed = [a | b for a, b in zip(changed, relabelled, strict=True)]
    if any(_is_number(new) and hit.any() for (_, new, _), hit in zip(rules, relabelled, strict=True)):
        return settle(levels), changed  # the analyst has given the labels numbers of their own
    found = replace(found, codes=np.where(levels.missing(), -1, found.codes))
    if any(map(_is_number, unlabelled & written)):
        return settle(
            replace(found, declared=True)
        ), changed  # a new set of codes, which the labels do not fit
    # A label on a few values, such as 99 "not asked", does not make a measurement a category.
    if unlabelled - written:
        return settle(found), changed
    return replace(settle(levels).as_levels(), coded=settle(found)), changed


def _with_labels(found: Levels, keys: list[str], labels: dict[str, str], exact: bool) -> Levels:
    positions = {key: float(position) for position, key in enumerate(labels)}
    places = [to_number(key) if _is_number(key) else positions.get(key, math.inf) for key in keys]
    texts = [labels.get(key, label) for key, label in zip(keys, found.labels, strict=True)]
    return Levels(found.codes, texts, declared=True, exact=exact, places=places)


def _is_number(text: str | None) -> bool:
    return text is not None and not math.isnan(to_number(text))
