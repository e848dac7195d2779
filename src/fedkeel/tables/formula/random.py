"""The random effects in a formula, such as `(1 + x | site)`, written as for R's lme4."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fedkeel.tables.files import RequestError
from fedkeel.tables.formula import syntax

INTERCEPT = "Intercept"
FORM = "as in y ~ x + (1 | site) or y ~ x + (1 + x | site)"


@dataclass(frozen=True)
class Grouping:
    columns: tuple[str, ...]
    """Rows of one site that agree in all of these are a group."""
    blocks: tuple[tuple[str, ...], ...]
    """The terms whose coefficients vary between groups. Those of one block are correlated."""

    @property
    def name(self) -> str:
        return ":".join(self.columns)


def split(text: str) -> tuple[str, list[tuple[str, str, str]]]:
    """The formula without its random effects, and for each of those its terms, its bars and its groups."""
    bare = syntax.QUOTED.sub(lambda found: "q" * len(found[0]), text)
    parts = []
    for start, bar, end in reversed(list(_barred(bare))):
        before, after = bare[:start].rstrip(), bare[end + 1 :].strip()
        if not before.endswith(("~", "+")) or "~" not in before or after[:1] not in ("", "+", "-"):
            raise RequestError(f"{text[start : end + 1]} must be added as a term of its own, {FORM}")
        bars = "||" if bare.startswith("||", bar) else "|"
        parts.append((text[start + 1 : bar].strip(), bars, text[bar + len(bars) : end].strip()))
        text = text[: len(before) - 1] + "~ 1" * before.endswith("~") + text[end + 1 :]
    return text, parts[::-1]


def _barred(bare: str) -> Iterator[tuple[int, int, int]]:
    """The places of each pair of outermost brackets that is no call and holds a bar, and of that bar."""
    depth, start, bar = 0, 0, None
    for found in re.finditer(r"[][(){}|]", bare):
        if found[0] in "([{":
            depth, start, bar = depth + 1, *((start, bar) if depth else (found.start(), None))
        elif found[0] == "|":
            bar = found.start() if depth == 1 and bar is None else bar
        else:
            depth -= 1
            if not depth and bar is not None and found[0] == ")" and not re.search(r"\w\s*$", bare[:start]):
                yield start, bar, found.start()


def grouping(parts: Sequence[tuple[str, str, str]], terms_of: Callable[[str], list[str]]) -> Grouping | None:
    """`terms_of` gives the names of the terms in a text, with the intercept first if it has one."""
    if not parts:
        return None
    groups = {_columns(group) for _, _, group in parts}
    if len(groups) > 1:
        raise RequestError(
            f"the random effects are of {' and '.join(sorted(map(':'.join, groups)))}, and a model takes one "
            "grouping. Keep the finest, and give the sites intercepts with the term site"
        )
    blocks: list[tuple[str, ...]] = []
    for terms, bars, _ in parts:
        blocks += zip(terms_of(terms), strict=True) if bars == "||" else [tuple(terms_of(terms))]
    named = [term for block in blocks for term in block]
    if not all(blocks) or not named:
        raise RequestError(f"a random effect has no term before its bar; write it {FORM}")
    if twice := [term for term in named if named.count(term) > 1]:
        raise RequestError(f"{twice[0]} has two random effects; write a further slope as (0 + x | site)")
    return Grouping(groups.pop(), tuple(blocks))


def _columns(group: str) -> tuple[str, ...]:
    pieces = syntax.QUOTED.split(group)
    if any("/" in piece for piece in pieces[::2]):
        raise RequestError(
            f"{group} asks for two levels of random effects, and a model takes one. For groups within sites "
            "write site + (1 | site:GROUP), which gives each site an intercept and each group a random one"
        )
    pieces[::2] = (piece.replace(":", ",") for piece in pieces[::2])
    listed = syntax.tree(f"[{''.join(pieces)}]")
    nodes = listed.elts if isinstance(listed, ast.List) else []
    plain = (
        n.args[0] if isinstance(n, ast.Call) and syntax.function_of(n) == "C" and n.args else n for n in nodes
    )
    names = list(map(syntax.column_of, plain))
    if not names or None in names:
        raise RequestError(f"after a bar comes the column that names each row's group, not '{group}': {FORM}")
    return tuple(map(str, names))
