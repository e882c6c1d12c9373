"""Sparse products with a mask or top_k, in a few rows, and of blocks. Times are whole calls."""

from functools import partial
from importlib.util import find_spec

import scipy.sparse as sp
import torch

import warpfit as wf
from benchmarks.matrices import GENERATED, rmat, scattered, stencil
from benchmarks.measure import call_ms, checked, in_turn, peak_bytes
from benchmarks.sparse import HAS_DATA, arrays, error_against, real, real_on_gpu, size_of, summary

TOP_K = 10
SCALES = {"R-MAT 16, 8 edges": (16, 8), "R-MAT 18, 4 edges": (18, 4)}


def in_scipy(x):
    return sp.csr_array(tuple(part.cpu().numpy() for part in arrays(x)[::-1]), x.shape)


def graphs(device):
    """Each as a tensor on a GPU, or in SciPy."""
    if HAS_DATA:
        yield "email-Enron", (real_on_gpu if device == "cuda" else real)("email-Enron")
    for name, sizes in SCALES.items():
        yield name, rmat(*sizes) if device == "cuda" else in_scipy(rmat(*sizes, "cpu"))


def entries(c):
    """Each one's row, the number of its cell, and its value."""
    rows = torch.repeat_interleave(c.crow_indices().diff()).long()
    return rows, rows * c.shape[1] + c.col_indices(), c.values()


def masked_by_torch(a):
    _, cells, values = entries(a @ a)
    wanted = entries(a)[1]
    places = torch.searchsorted(cells, wanted).clamp_(max=len(cells) - 1)
    places = places[cells[places] == wanted]
    return cells[places], values[places]


def largest_by_torch(a):
    """The kept values of each row, from the largest down."""
    rows, _, values = entries(c := a @ a)
    values, order = values.sort(descending=True, stable=True)
    values = values[rows[order].int().argsort(stable=True)]
    return values[torch.arange(len(rows), device=a.device) - c.crow_indices()[rows] < TOP_K]


def relative(found, expected):
    same = found.shape == expected.shape
    return float(abs(found - expected).max() / abs(expected).max()) if same else float("inf")


def selected_on_gpu():
    cases = {}
    for name, a in graphs("cuda"):
        cuts = {"mask": (a, masked_by_torch), "top_k": (TOP_K, largest_by_torch)}
        for option, (value, by_torch) in cuts.items():
            peak, c = peak_bytes(call := partial(wf.spgemm, a, a, **{option: value}))
            if option == "mask":
                cells, expected = by_torch(a)
                error = relative(c.values(), expected) if entries(c)[1].equal(cells) else 1
            else:
                error = relative(c.values().sort().values, by_torch(a).sort().values)
            cases[f"{name}, {option}"] = {
                **in_turn({"ours": call, "our full product": partial(wf.spgemm, a, a)}, 15),
                "cuSPARSE, then PyTorch": call_ms(partial(by_torch, a), 3),
                "peak": peak / size_of(a if option == "mask" else c),
                "error": checked(error, 1e-13),
            }
    return summary("A·A, masked or top 10", cases, ["our full product", "cuSPARSE, then PyTorch"])


def selected_on_cpu():
    import graphblas
    from sparse_dot_topn import sp_matmul_topn

    threads, cases = torch.get_num_threads(), {}
    graphblas.ss.config["nthreads"] = threads
    for name, a in graphs("cpu"):
        x, matrix = graphblas.io.from_scipy_sparse(a), sp.csr_matrix(a)
        # GraphBLAS takes dot products if it is given the transpose, and otherwise sums of rows.
        masked = [lambda y=y, x=x: x.mxm(y).new(mask=x.S).wait() for y in (x, x.T.new().T)]
        largest = partial(sp_matmul_topn, matrix, matrix, TOP_K, n_threads=threads)
        c, theirs = wf.spgemm(a, a, mask=a), graphblas.io.to_scipy_sparse(masked[0]())
        cases[f"{name}, mask"] = {
            "ours": call_ms(partial(wf.spgemm, a, a, mask=a), 7),
            "peer": min(call_ms(call, 5) for call in masked),
            "error": checked(relative(c.data, theirs.sorted_indices().data), 1e-13),
        }
        sums = [
            c.sum(1).reshape(-1, 1) for c in (wf.spgemm(a, a, top_k=TOP_K), sp.csr_array(largest()))
        ]
        cases[f"{name}, top_k"] = {
            "ours": call_ms(partial(wf.spgemm, a, a, top_k=TOP_K), 7),
            "peer": call_ms(largest, 5),
            "error": checked(relative(*sums), 1e-13),
        }
    return summary("A·A, masked (GraphBLAS) or top 10 (sparse_dot_topn), CPU", cases, ["peer"])


def few_rows():
    def gram(each):
        x = scattered((10**6, 64), each * 10**6)
        return x.t().to_sparse_csr(), x

    def long_rows(name):
        graph = GENERATED[name]()
        return scattered((8, len(graph)), 800_000), graph

    makers = {f"XᵀX, 10⁶ x 64, {each} a row": partial(gram, each) for each in (2, 8)}
    for name in ("R-MAT 18, 4 edges", "uniform, 10⁶ rows, 8 a row"):
        makers[f"8 rows of 10⁵ entries times {name}"] = partial(long_rows, name)
    cases = {}
    for name, make in makers.items():
        a, b = make()
        cases[name] = {
            **in_turn({"ours": partial(wf.spgemm, a, b), "cuSPARSE": partial(a.__matmul__, b)}, 15),
            "error": checked(error_against(arrays(wf.spgemm(a, b)), arrays(a @ b)), 1e-12),
        }
    return summary("products of a few rows", cases, ["cuSPARSE"])


def blocks_on_gpu():
    cases = {}
    for side, axes, unknowns in [(700, 2, 2), (35, 3, 3), (20, 3, 6)]:
        a = stencil(side, axes, axes, unknowns)
        x = (
            in_scipy(a).tobsr((unknowns, unknowns)).sorted_indices()
        )  # PyTorch converts on the CPU too
        x = torch.sparse_bsr_tensor(
            x.indptr, x.indices, x.data, x.shape, device="cuda", check_invariants=False
        )
        calls = {"ours": partial(wf.spgemm, x, x), "ours from CSR": partial(wf.spgemm, a, a)}
        cases[f"{3**axes}-point, {unknowns} unknowns, {side} a side"] = {
            **in_turn(calls, 5),
            "error": checked(
                error_against(arrays(wf.spgemm(x, x)), arrays(wf.spgemm(a, a))), 1e-13
            ),
        }
    return summary("A·A from BSR", cases, ["ours from CSR"])


def blocks_on_cpu():
    from pyamg import smoothed_aggregation_solver
    from pyamg.gallery import linear_elasticity

    a, modes = linear_elasticity((300, 300))
    level = smoothed_aggregation_solver(a, modes, max_levels=2).levels[0]
    cases = {}
    for name, (x, y) in {
        "A·A": (a, a),
        "A·P": (a, level.P),
        "R·AP": (level.R, a @ level.P),
    }.items():
        cases[name] = {
            "ours": call_ms(partial(wf.spgemm, x, y), 9),
            "SciPy": call_ms(partial(x.__matmul__, y), 9),
            "error": checked(abs(wf.spgemm(x, y) - x @ y).max() / abs(x @ y).max(), 1e-13),
        }
    return summary("PyAMG's elasticity on 300², BSR, CPU", cases, ["SciPy"])


GPU_WORKLOADS = {
    "spgemm-selected": selected_on_gpu,
    "spgemm-few-rows": few_rows,
    "spgemm-blocks": blocks_on_gpu,
}
CPU_WORKLOADS = {"spgemm-blocks-cpu": blocks_on_cpu} if find_spec("pyamg") else {}
if find_spec("graphblas") and find_spec("sparse_dot_topn"):
    CPU_WORKLOADS["spgemm-selected-cpu"] = selected_on_cpu
