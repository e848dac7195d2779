import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedkeel.methods.quasi_newton import InverseHessian


def hessian_and_directions(seed, size):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(size, 2 * size))
    return factor @ factor.T, rng.normal(size=(size, size))


@given(st.integers(0, 10**6), st.integers(1, 8))
def test_a_block_that_spans_the_space_gives_the_exact_inverse(seed, size):
    hessian, directions = hessian_and_directions(seed, size)
    empty = InverseHessian.empty(size, np.dtype(float), 1.0)
    memory = empty.learn(empty.block((s, hessian @ s) for s in directions), capacity=size)
    np.testing.assert_allclose(hessian @ memory.solve(np.ones(size)), 1, atol=1e-7)


@given(st.integers(0, 10**6), st.integers(3, 8))
def test_the_recursion_equals_the_dense_bfgs_formula_on_the_newest_pairs(seed, size):
    hessian, directions = hessian_and_directions(seed, size)
    memory = InverseHessian.empty(size, np.dtype(float), 1.0)
    for s in directions:
        memory = memory.learn([(s, hessian @ s)], capacity=2)
    inverse = memory.scale * np.eye(size)
    for s in directions[-2:]:
        keep = np.eye(size) - np.outer(s, hessian @ s) / (s @ hessian @ s)
        inverse = keep @ inverse @ keep.T + np.outer(s, s) / (s @ hessian @ s)
    np.testing.assert_allclose(memory.solve(np.ones(size)), inverse.sum(axis=1), atol=1e-10)


def test_a_pair_with_no_positive_curvature_is_left_out():
    s = np.ones(2)
    memory = InverseHessian.empty(2, np.dtype(float), 1.0).learn(
        [(s, -s), (s, 0 * s), (0 * s, s)], capacity=5
    )
    assert len(memory.steps) == 0
