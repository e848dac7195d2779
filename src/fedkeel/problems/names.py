"""The dotted names of a model's arrays, and the patterns that pick some of them."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import jax

from fedkeel.errors import InputError
from fedkeel.vector import Tree

MOST_LISTED = 12


def leaf_names(params: Tree, buffers: Tree) -> list[str]:
    """A name for each array of the parameters, and then for each of the buffers."""

    def names(tree: Tree, prefix: str = "") -> list[str]:
        paths = (path for path, _ in jax.tree.leaves_with_path(tree))
        return [
            prefix + (jax.tree_util.keystr(path, simple=True, separator=".") or "values") for path in paths
        ]

    trained, held = names(params), names(buffers)
    listed = trained + (held if set(trained).isdisjoint(held) else names(buffers, "buffers."))
    if len(set(listed)) < len(listed):
        raise InputError("two of the model's arrays have the same dotted name; rename keys that hold a dot")
    return listed


def matching(patterns: str | Iterable[str], names: list[str]) -> tuple[bool, ...]:
    """For each array, whether a pattern of `personal=` names it or a part that holds it."""
    listed = patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    found: set[str] = set()
    for pattern in listed:
        if not isinstance(pattern, str):
            raise InputError(f'personal takes patterns such as ["head.*"], not {pattern!r:.60}')
        own = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not own:
            shown = names if len(names) <= MOST_LISTED else [*names[:6], "…", *names[-6:]]
            raise InputError(
                f"personal: {pattern!r} matches nothing that training changes; those are {', '.join(shown)}"
            )
        found |= own
    return tuple(name in found for name in names)
