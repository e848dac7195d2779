"""Finding the sums of vectors that a round leaves as they are, such as SCAFFOLD's c − Σ p_i c_i.

Each adds as many false eigenvalues of 1 as the model has parameters, and rounding feeds them into a
Krylov search one after another. No method has to declare them.
"""

from collections.abc import Callable

import numpy as np

from fedkeel.analysis.layout import Layout
from fedkeel.krylov import Operator, probe

EXACT = 1e-11


def conserving(operator: Operator, layout: Layout, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The orthogonal projection onto the states in which every such sum is zero, as it is in a run."""
    vectors = [
        (places, weights if len(places) > 1 else np.ones(1)) for places in layout.vectors(len(weights))
    ]

    def sums(state: np.ndarray) -> np.ndarray:
        return np.array([shares @ state[..., places] for places, shares in vectors])

    if len(vectors) < 2:
        return lambda state: state
    pushes = (probe(layout.size, seed) for seed in range(len(vectors) + 1))
    changes = np.hstack([sums(operator(push) - push) for push in pushes])
    lengths = np.linalg.norm(changes, axis=1) + np.finfo(float).tiny
    left, singular, _ = np.linalg.svd(changes / lengths[:, None], full_matrices=False)
    rules = (left[:, singular < EXACT] / (lengths[:, None] / lengths.min())).T
    inverse = np.linalg.pinv(rules * [shares @ shares for _, shares in vectors] @ rules.T)

    def project(state: np.ndarray) -> np.ndarray:
        excesses = np.tensordot(rules.T @ inverse @ rules, sums(state), 1)
        for (places, shares), excess in zip(vectors, excesses, strict=True):
            state[..., places] -= shares[:, None] * excess[..., None, :]
        return state

    return project if len(rules) else lambda state: state
