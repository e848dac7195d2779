"""Which columns each term has, and what they are called."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import formulaic
import pandas as pd

from fedkeel.errors import InputError
from fedkeel.tables.formula.bases import Basis
from fedkeel.tables.formula.terms import Factor

MAX_COLUMNS = 20_000

Term = tuple[int, ...]  # indices of factors


@dataclass(frozen=True)
class Block:
    """The products of some factors' columns, the first varying fastest. With no factors, the intercept."""

    term: str
    factors: tuple[int, ...] = ()
    reduced: tuple[bool, ...] = ()  # for each factor, whether its reference level is left out


def lay_out(factors: Sequence[Factor], terms: Sequence[Term], intercept: bool) -> list[Block]:
    """The blocks that formulaic would make of these terms, given which factors are categories."""
    mixed = [term for term in terms if any(factors[index].category for index in term)]
    # Whether a category loses a level depends only on the terms that hold the rest of its own.
    numeric_parts = {frozenset(index for index in term if not factors[index].category) for term in mixed}
    relevant = [term for term in terms if term in mixed or frozenset(term) in numeric_parts]
    scoped: dict[Term, list[tuple[Term, tuple[bool, ...]]]] = {}
    if mixed:
        used = {index for term in relevant for index in term}
        stand_in = pd.DataFrame(
            {f"x{i}": pd.Categorical(["a", "b"]) if factors[i].category else [0.0, 1.0] for i in used}
        )
        text = " + ".join(
            [str(int(intercept)), *(":".join(f"x{index}" for index in term) for term in relevant)]
        )
        spec = formulaic.Formula(text, _ordering="none").get_model_matrix(stand_in).model_spec
        for term, found in zip(relevant, spec.structure[intercept:], strict=True):
            scoped[term] = [
                (tuple(int(f.factor.expr[1:]) for f in part.factors), tuple(f.reduced for f in part.factors))
                for part in found.scoped_terms
            ]
    return [Block("Intercept")] * intercept + [
        Block(":".join(factors[index].name for index in term), *part)
        for term in terms
        for part in scoped.get(term, [(term, (False,) * len(term))])
    ]


def labels(factor: Factor, reduced: bool) -> list[str]:
    if factor.basis:
        return [f"{factor.name}[{suffix}]" for suffix in Basis(factor.basis).suffixes]
    if not factor.category:
        return [factor.name]
    if reduced:
        return [f"{factor.name}[T.{level}]" for level in factor.levels if level != factor.reference]
    return [f"{factor.name}[{level}]" for level in factor.levels]


def column_names(factors: Sequence[Factor], blocks: Sequence[Block]) -> list[list[str]]:
    """The names of each block's columns."""
    parts = [[labels(factors[i], cut) for i, cut in zip(b.factors, b.reduced, strict=True)] for b in blocks]
    widths = [math.prod(map(len, part)) for part in parts]
    if sum(widths) > MAX_COLUMNS:
        widest = blocks[widths.index(max(widths))].term
        raise InputError(
            f"the design has {sum(widths):,} columns, and the limit is {MAX_COLUMNS:,}; "
            f"{widest} makes {max(widths):,}"
        )
    return [
        [":".join(reversed(names)) or "Intercept" for names in itertools.product(*reversed(part))]
        for part in parts
    ]
