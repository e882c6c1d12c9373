import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import warpfit as wf
from tests.helpers import DTYPES, LAYOUTS, TOLERANCE, distance, normal, scattered, wide

ACTIVATIONS = {None: lambda z: z, "relu": lambda z: z.clip(0), "sigmoid": expit, "tanh": np.tanh}

# Square, tall and wide, on both sides of each switch of the plans.
SHAPES = [
    (1, 1),
    (1, 70),
    (33, 5),
    (256, 256),
    (784, 500),
    (1001, 1003),
    (2500, 2048),
    (3, 300_001),
    (32, 200_000),
    (50_000, 300),
    (400_000, 2),
    (150_000, 32),
    (1100, 4096),
    (2201, 2003),
    (100, 50_000),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_contiguous_matrices(shape, dtype, device):
    a = normal(*shape, dtype=dtype, device=device)
    y, x = (normal(size, dtype=dtype, device=device, seed=1) for size in shape)
    matrix = wide(a).copy()
    # On a CPU, BLAS adds in one long run.
    limit = TOLERANCE[dtype] * (3 if device == "cuda" else 3 + 0.1 * max(shape) ** 0.5)
    assert distance(wf.gemv(a, x, bias=y), matrix @ wide(x) + wide(y)) < limit
    found = wf.gemv(a, y, transpose=True, activation="relu", bias=x + 1e3)
    assert distance(found, (wide(y) @ matrix + wide(x + 1e3)).clip(0)) < limit
    assert wf.ger(a, y, x, alpha=-2) is a
    assert distance(a, matrix - 2 * np.outer(wide(y), wide(x))) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_strides(seed, dtype, device):
    rng = np.random.default_rng(seed)
    m, n = (np.exp(rng.uniform(1, 6, 2)).astype(int) * rng.choice([1, 4], 2)).tolist()
    a, x, y, out = (scattered(shape, dtype, device, rng) for shape in [(m, n), (n,), (m,), (m,)])
    activation = list(ACTIVATIONS)[seed % 4]
    assert wf.gemv(a, x, bias=y, activation=activation, out=out) is out
    expected = ACTIVATIONS[activation](wide(a) @ wide(x) + wide(y))
    assert distance(out, expected) < 10 * TOLERANCE[dtype]
    assert distance(wf.gemv(a, y, transpose=True), wide(y) @ wide(a)) < 3 * TOLERANCE[dtype]
    expected, padding = wide(a) + np.outer(wide(y), wide(x)), a._base.isnan().sum()
    assert distance(wf.ger(a, y, x), expected) < TOLERANCE[dtype]
    assert a._base.isnan().sum() == padding


@pytest.mark.gpu
def test_long_positive_sums_stay_accurate():
    a = normal(4, 2_000_000, dtype=torch.float32, device="cuda").abs()
    for matrix in (a, a.T.contiguous().T):
        assert distance(wf.gemv(matrix, a[0]), wide(a) @ wide(a[0])) < 1e-6


def test_broadcast_matrix(device):
    row, x = normal(1, 8, device=device), normal(8, device=device)
    for a in (row.expand(8, 8), row.T.expand(8, 8)):
        assert distance(wf.gemv(a, x), wide(a) @ wide(x)) < 1e-14


@pytest.mark.also_emulated
def test_extreme_values(device):
    a, x = torch.tensor([[-1e30], [1e30], [torch.nan]], device=device), torch.ones(1, device=device)
    for activation, limits in [("relu", [0, 1e30]), ("logistic", [0, 1]), ("tanh", [-1, 1])]:
        found = wide(wf.gemv(a, x, activation=activation))
        assert np.allclose(found, [*limits, np.nan], equal_nan=True)


def test_empty_matrices(device):
    a, bias = torch.ones(3, 0, device=device), torch.full((3,), -2.0, device=device)
    assert wf.gemv(a, a[0]).tolist() == [0] * 3
    assert wf.gemv(a, a[0], bias=bias).tolist() == [-2] * 3
    assert wf.gemv(a, bias, transpose=True).shape == (0,)
    assert wf.ger(a, bias, a[0]) is a


def test_complex_is_not_conjugated(device):
    rng = np.random.default_rng(0)
    a, x = (scattered(shape, torch.complex128, device, rng) for shape in [(4, 4), (4,)])
    assert distance(wf.gemv(a.conj(), x, transpose=True), wide(x) @ wide(a).conj()) < 1e-14
    expected = wide(a) + 1j * np.outer(wide(x), wide(x))
    assert distance(wf.ger(a, x, x, alpha=1j), expected) < 1e-14


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_numpy_layouts(layout):
    a, x, y = wide(normal(4, 5)), wide(normal(5)), wide(normal(4))
    assert distance(wf.gemv(layout(a), x), a @ x) < 1e-14
    target = layout(a.astype(np.float32))
    if isinstance(target, np.ndarray) and target.flags.writeable:
        assert wf.ger(target, y, x) is target
        assert distance(target, a + np.outer(y, x)) < 1e-6


def test_table_keeps_its_labels():
    table = pd.DataFrame([[1, 2]], ["r"], ["c", "d"])
    assert wf.gemv(table, [1, 1]).to_dict() == {"r": 3}
    assert wf.gemv(table, [2], transpose=True).to_dict() == {"c": 2, "d": 4}


A, X, Y = np.ones((2, 3)), np.ones(3), np.ones(2)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: wf.gemv(X, X), ValueError, "a must be a matrix"),
        (lambda: wf.gemv(A, Y), ValueError, r"x must have shape \(3,\)"),
        (
            lambda: wf.gemv(A, X, transpose=True),
            ValueError,
            r"x must have shape \(2,\) to match a.T",
        ),
        (lambda: wf.gemv(A, X, bias=X), ValueError, "bias must have shape"),
        (lambda: wf.gemv(A, X, out=X.copy()), ValueError, "out must have shape"),
        (lambda: wf.gemv(A, X, out=X[1:]), ValueError, "out overlaps x"),
        (lambda: wf.gemv(A, X, out=A[:, 0]), ValueError, "out overlaps a"),
        (lambda: wf.gemv(A, X, activation="gelu"), ValueError, "activation must be"),
        (lambda: wf.gemv(A * 1j, X, activation="relu"), TypeError, "needs real"),
        (lambda: wf.ger(A, X, Y), ValueError, r"x must have shape \(2,\)"),
        (lambda: wf.ger(A, Y, A[0]), ValueError, "a overlaps y"),
        (lambda: wf.ger(A.astype(int), Y, X), TypeError, "a has type int64"),
        (lambda: wf.ger(A, Y * 1j, X), TypeError, "a has type float64"),
        (lambda: wf.ger(A, Y, X, alpha="2"), TypeError, "alpha must be"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
    assert all((array == 1).all() for array in (A, X, Y))


@pytest.mark.gpu
def test_matrix_past_2_to_the_31():
    if torch.cuda.mem_get_info()[0] < 10e9:
        pytest.skip("needs 10 GB")
    a = torch.zeros(46_345, 46_345, device="cuda")
    x = normal(len(a), dtype=torch.float32, device="cuda")
    wf.ger(a, x, x)
    for transpose in (False, True):
        assert distance(wf.gemv(a, x, transpose=transpose), wide(x) * (wide(x) @ wide(x))) < 1e-6
