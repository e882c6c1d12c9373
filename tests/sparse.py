"""Sparse test matrices, and SciPy as their judge."""

import numpy as np
import scipy.sparse as sp
import torch


def random_csr(shape, entries, seed=0, dtype=np.float64, skew=1.0):
    """With `skew` above 1, the first rows and columns are much fuller than the rest."""
    rng = np.random.default_rng([seed, *shape])
    places = [(size * rng.random(entries) ** skew).astype(np.int64) for size in shape]
    return with_values(sp.csr_array((np.ones(entries), places), shape), seed, dtype)


def with_values(pattern, seed, dtype=np.float64):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, pattern.nnz))
    values = real + 1j * imaginary if np.dtype(dtype).kind == "c" else real
    return sp.csr_array((values.astype(dtype), pattern.indices, pattern.indptr), pattern.shape)


def with_integers(pattern, seed, dtype=np.float64, most=300):
    """Their sums are exact in any order. With a small `most`, many of them tie."""
    values = np.random.default_rng(seed).integers(-most, most + 1, pattern.nnz)
    return sp.csr_array((values.astype(dtype), pattern.indices, pattern.indptr), pattern.shape)


def ones_at(x):
    x = sp.csr_array(x)
    return sp.csr_array((np.ones(x.nnz), x.indices.copy(), x.indptr.copy()), x.shape)


def shuffled(x):
    """The same matrix with each entry in two halves, and each row out of order."""
    rows = x.tocoo().row.repeat(2)
    order = np.lexsort([np.random.default_rng(0).random(len(rows)), rows])
    parts = (x.data.repeat(2)[order] / 2, x.indices.repeat(2)[order], 2 * x.indptr)
    return sp.csr_array(parts, x.shape)


def on(device, x, index=torch.int32):
    """A SciPy CSR matrix as it is stored, unchecked, in torch."""
    pointers, columns = (torch.tensor(part, dtype=index) for part in (x.indptr, x.indices))
    return torch.sparse_csr_tensor(
        pointers, columns, torch.tensor(x.data), x.shape, device=device, check_invariants=False
    )


def in_scipy(c):
    if not isinstance(c, torch.Tensor):
        return c
    parts = c.crow_indices(), c.col_indices(), c.values()
    torch.sparse_csr_tensor(*parts, c.shape, check_invariants=True)
    return sp.csr_array(tuple(part.cpu().numpy() for part in parts[::-1]), c.shape)


def assert_is_product(c, a, b):
    """The pattern is that of the product of ones, and each value is right to its own rounding."""
    c = in_scipy(c)
    a, b = (sp.csr_array(x.astype(np.result_type(x.dtype, float)), copy=True) for x in (a, b))
    terms = (ones_at(a) @ ones_at(b)).sorted_indices()
    assert c.shape == terms.shape
    np.testing.assert_array_equal(c.indptr, terms.indptr)
    np.testing.assert_array_equal(c.indices, terms.indices)
    rounding = terms.sqrt().multiply(abs(a) @ abs(b)) * (8 * float(np.finfo(c.dtype).eps))
    assert np.isfinite(c.data).all()
    assert (abs(c - a @ b) > rounding).nnz == 0


def assert_is_selected(c, a, b, mask=None, top_k=None, threshold=None):
    """Exactly, so for values whose sums are not rounded."""
    places = ones_at(a) @ ones_at(b)
    places = sp.csr_array(places if mask is None else places.multiply(ones_at(mask)))
    rows, columns = places.sorted_indices().tocoo().coords
    values = (a @ b).sorted_indices()[rows, columns] if len(rows) else np.zeros(0)
    kept = np.ones(len(rows), bool) if threshold is None else ~(values <= threshold)
    if top_k is not None:
        order = np.lexsort(
            [columns, np.where(np.isnan(values), 0, -values), ~np.isnan(values), rows]
        )
        kept[order[np.arange(len(rows)) - places.indptr[rows] >= top_k]] = False
    c = in_scipy(c)
    assert c.shape == places.shape
    np.testing.assert_array_equal(c.indptr, np.searchsorted(rows[kept], np.arange(c.shape[0] + 1)))
    np.testing.assert_array_equal(c.indices, columns[kept])
    np.testing.assert_array_equal(c.data, values[kept])


def product_with_rows(recipes, seed=0, dtype=np.float64):
    """Matrices a and b with a row of a @ b for each (entries, products, sorted columns)."""
    rng = np.random.default_rng(seed)
    b_rows = []
    for entries, products, columns in recipes:
        cuts = np.arange(entries + 1) * products // entries
        dealt = rng.permutation(columns)[np.arange(products) % len(columns)]
        b_rows += [np.sort(part) for part in np.split(dealt, cuts[1:-1])]
    columns = np.concatenate(b_rows)
    pointers = np.cumsum([0, *map(len, b_rows)])
    b = sp.csr_array((np.ones(len(columns)), columns, pointers), (len(b_rows), columns.max() + 1))
    pointers = np.cumsum([0, *(recipe[0] for recipe in recipes)])
    a = sp.csr_array((np.ones(len(b_rows)), np.arange(len(b_rows)), pointers))
    return with_values(a, seed, dtype), with_values(b, seed + 1, dtype)
