"""Shapes, strides and kinds of array."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import warpfit as wf
from tests.helpers import DTYPES, LAYOUTS, distance, normal, scattered, wide
from tests.matrices import COMPLEX, adjoint


def parts(result):
    return [*result] if isinstance(result, tuple) else [result]


def by_numpy(name, *arrays):
    options = {"full_matrices": False} if name == "svd" else {}
    return getattr(np.linalg, name)(*arrays, **options)


def assert_like_numpy(name, found, *arrays, tolerance=1e-12):
    for ours, theirs in zip(parts(found), parts(by_numpy(name, *map(wide, arrays))), strict=True):
        ours, has_free_sign = wide(ours), name in ("eigh", "svd")
        assert (
            distance(*((abs(ours), abs(theirs)) if has_free_sign else (ours, theirs))) < tolerance
        )


def random_case(name, seed, device):
    """With random strides and broadcasting. Only the triangle that is read makes sense."""
    rng = np.random.default_rng([seed, len(name)])
    dtype = (DTYPES + COMPLEX)[seed % (2 if name in ("eigh", "svd") else 4)]
    n, k = (int(rng.choice([rng.integers(1, 33), 2 ** rng.integers(4)])) for _ in range(2))
    batch = rng.integers(1, [[70], [5, 9], [3, 3, 4], [3, 3, 3, 3]][rng.integers(4)]).tolist()
    own = [[size if rng.random() < 0.8 else 1 for size in batch] for _ in range(2)]
    a = scattered((*own[0], n, k if name == "svd" else n), dtype, device, rng)
    a.div_(4 * n).diagonal(0, -2, -1).add_(torch.arange(1, min(a.shape[-2:]) + 1, device=device))
    b = scattered((*own[1][rng.integers(2) :], n, k), dtype, device, rng)
    return [x.conj() if rng.random() < 0.5 else x for x in ((a, b) if name == "solve" else (a,))]


def check_random_case(name, seed, device):
    inputs = random_case(name, seed, device)
    before = [x.clone() for x in inputs]
    found, eps = getattr(wf.linalg, name)(*inputs), torch.finfo(inputs[0].dtype).eps
    assert_like_numpy(name, found, *inputs, tolerance=100 * eps)
    assert all(map(torch.equal, inputs, before))
    assert all(x.is_contiguous() and x.device == inputs[0].device for x in parts(found))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", wf.linalg.__all__)
def test_random_shapes_and_strides(name, seed, device):
    check_random_case(name, seed, device)


@pytest.mark.also_emulated
@pytest.mark.parametrize(("name", "seed"), [("solve", 10), ("slogdet", 11), ("svd", 12)])
def test_strides_in_the_emulator_too(name, seed, device):
    check_random_case(name, seed, device)


@pytest.mark.also_emulated
@pytest.mark.parametrize(("count", "offset"), [(515, 0), (300, 1)])
def test_whole_and_short_blocks(count, offset, device):
    a = normal(offset + 9 * count, dtype=torch.float32, device=device)[offset:].view(count, 3, 3)
    a.diagonal(0, 1, 2).add_(9)
    assert_like_numpy("inv", wf.linalg.inv(a), a, tolerance=1e-6)


@pytest.mark.parametrize("columns", [9, 33, 64, 65])
def test_many_columns(columns, device):
    a, b = normal(5, 4, 4, device=device), normal(5, 4, columns, device=device)
    assert_like_numpy("solve", wf.linalg.solve(a, b), a, b)


@pytest.mark.parametrize("n", [4, 11, 33])
def test_only_the_lower_triangle_is_read(n, device):
    square = normal(6, n, n, device=device)
    a = square @ square.mT + n * torch.eye(n, device=device)
    half = a.tril() + torch.full_like(a, torch.nan).triu(1)
    assert_like_numpy("eigh", wf.linalg.eigh(half), a, tolerance=1e-9)
    assert_like_numpy("cholesky", wf.linalg.cholesky(half), a)
    assert_like_numpy("solve", wf.linalg.solve(half, a[0, 0], assume_a="pos"), a, a[0, 0])


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3, 3), (2, 0, 0), (3, 3)])
@pytest.mark.parametrize("name", wf.linalg.__all__)
def test_empty_batches_and_a_lone_matrix(name, shape, device):
    a = torch.eye(shape[-1], dtype=torch.float64, device=device).expand(shape)
    inputs = [a] * (2 if name == "solve" else 1)
    expected = parts(by_numpy(name, *map(wide, inputs)))
    for ours, theirs in zip(parts(getattr(wf.linalg, name)(*inputs)), expected, strict=True):
        np.testing.assert_array_equal(wide(ours), theirs, strict=True)


@pytest.mark.parametrize("dtype", ["int32", "bool", "float32", "float64", "complex64"])
@pytest.mark.parametrize("name", wf.linalg.__all__)
def test_types_and_fields_are_numpys(name, dtype):
    for a in (np.eye(3, dtype=dtype), np.eye(3, dtype=dtype)[None]):
        inputs = [a, a[..., 0].ravel()] if name == "solve" else [a]
        found, expected = getattr(wf.linalg, name)(*inputs), by_numpy(name, *inputs)
        assert getattr(found, "_fields", None) == getattr(expected, "_fields", None)
        kinds = [[(type(x), x.dtype, x.shape) for x in parts(each)] for each in (found, expected)]
        assert kinds[0] == kinds[1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_numpy_layouts(layout):
    a = normal(5, 3, 3).numpy()
    given = LAYOUTS[layout](a)
    assert_like_numpy("solve", wf.linalg.solve(given, LAYOUTS[layout](adjoint(a))), a, adjoint(a))
    assert_like_numpy("svd", wf.linalg.svd(given), a)


def test_mixed_types_are_promoted():
    a = 2 * torch.eye(2)
    assert wf.linalg.inv(a.bfloat16()).dtype == torch.float32
    assert wf.linalg.solve(a, np.array([2j, 4])).tolist() == [1j, 2]
    assert wf.linalg.det(torch.complex(a, a).conj().imag) == 4


def test_labels_that_still_apply_are_kept():
    coords = {"cell": ["a", "b"], "row": [10, 20, 30], "col": ["x", "y", "z"]}
    a = xr.DataArray(normal(2, 3, 3).numpy(), coords)
    assert wf.linalg.det(a).indexes["cell"].tolist() == ["a", "b"]
    assert wf.linalg.inv(a).dims == ("cell", "col", "row")
    assert wf.linalg.solve(a, np.ones(3)).indexes["col"].tolist() == ["x", "y", "z"]
    assert wf.linalg.solve(a.rename(col="column"), a).dims == ("cell", "column", "new_column")
    u, s, vh = wf.linalg.svd(a)
    assert abs(xr.dot(u * s, vh, dim="component") - a).max() < 1e-14
    table = pd.DataFrame([[2, 1], [1, 2]], ["p", "q"], ["r", "s"])
    assert wf.linalg.solve(table, [3, 3]).to_dict() == {"r": 1, "s": 1}
    assert wf.linalg.eigh(table).eigenvalues.tolist() == pytest.approx([1, 3])
    assert wf.linalg.svd(table).Vh.columns.tolist() == ["r", "s"]


def test_threads_report_the_first_failure(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    a = normal(30_001, 3, 3)
    assert_like_numpy("inv", wf.linalg.inv(a), a, tolerance=1e-9)
    a[[29_999, 15_000]] = 0
    with pytest.raises(np.linalg.LinAlgError, match=r"a\[15000\]"):
        wf.linalg.inv(a)


@pytest.mark.gpu
def test_cupy_in_and_out():
    cupy = pytest.importorskip("cupy")
    a = cupy.asarray(normal(9, 3, 3).numpy())
    found = wf.linalg.svd(a)
    assert all(isinstance(part, cupy.ndarray) for part in found)
    assert_like_numpy("svd", tuple(part.get() for part in found), a.get())


@pytest.mark.gpu
def test_batches_past_2_to_the_31_elements():
    count = (1 << 31) // 9 + 1000
    if torch.cuda.mem_get_info()[0] < 4 * 9 * 4 * count:
        pytest.skip("needs 35 GB")
    a = torch.eye(3, device="cuda").repeat(count, 1, 1)
    a[-1] *= 4
    assert wf.linalg.det(a)[-2:].tolist() == [1, 64]
    assert wf.linalg.inv(a)[-2:, 2, 2].tolist() == [1, 0.25]
    assert wf.linalg.eigh(a).eigenvalues[-2:, 2].tolist() == [1, 4]
    a[-2] = 0
    with pytest.raises(np.linalg.LinAlgError, match=str(count - 2)):
        wf.linalg.inv(a)
    del a
    torch.cuda.empty_cache()
