"""Gene programmes from raw counts, beside cNMF where that is installed."""

import io
import os
import warnings
from contextlib import redirect_stdout
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import anndata
import numpy as np
import pandas as pd
import scipy.sparse
import torch
from scipy.optimize import linear_sum_assignment
from threadpoolctl import threadpool_limits

import warpfit as wf
from benchmarks.large import pinned_bytes_per_ms
from benchmarks.measure import Row, call_ms, checked, peak_bytes, timed
from warpfit.analysis.pool import usages_of
from warpfit.estimators.nmf.options import operand_of, settings_of, source_of
from warpfit.runtime.cuda.conveyor import Conveyor
from warpfit.solvers.driver import Driver
from warpfit.solvers.nmf.ensemble import Ensemble, Start
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.nmf.search import _by_rank, random_fits

RANKS, STABLE = range(5, 16), 0.9
quietly = partial(warnings.catch_warnings, action="ignore")


def kang(folder):
    """Blood cells, of which the last half had interferon-beta."""
    stored = np.load(path := Path(folder, "genes/kang_ifnb_counts.npz"))
    counts = scipy.sparse.csr_matrix(scipy.sparse.load_npz(path), dtype=np.float32)
    obs = pd.DataFrame({"stimulated": stored["stimulated"]}).rename(index="cell{}".format)
    return anndata.AnnData(counts, obs, pd.DataFrame(index=stored["genes"]))


@cache
def planted(cells, genes=2000, programmes=10, fill=0.15):
    """Poisson counts of cells that each mix a few programmes."""
    rng = np.random.default_rng(0)
    spectra = rng.gamma(0.3, size=(programmes, genes))
    spectra *= 1.2 * fill / spectra.mean()
    usages = rng.dirichlet([0.2] * programmes, cells)
    parts = np.array_split(usages, cells // 5000 + 1)
    return scipy.sparse.vstack(
        [scipy.sparse.csr_array(rng.poisson(part @ spectra).astype(np.uint16)) for part in parts]
    )


def by_cnmf(path, rank, n_init, workers=1):
    """Its genes, usages and scores, from the file to the results, with no figure."""
    from cnmf import cNMF

    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        run = cNMF(folder, "run")
        run.prepare(str(path), [rank], n_iter=n_init, seed=0)
        if workers == 1:
            run.factorize()
        else:
            with threadpool_limits(1):
                run.factorize_multi_process(workers)
        run.combine()
        run.consensus(rank, show_clustering=False, build_ref=False)
        usages, scores, *_ = run.load_results(rank, 0.5)
        return Path(run.paths["nmf_genes_list"]).read_text().split("\n"), usages, scores


def correlations(result, usages, scores):
    """Of each of our programmes with its match: the lower of those of scores and of usages."""
    count = result.n_components
    of_scores, of_usages = (
        np.corrcoef(ours.T, theirs.T)[:count, count:]
        for ours, theirs in ((result.scores, scores), (result.usages, usages))
    )
    return np.minimum(of_scores, of_usages)[linear_sum_assignment(of_scores, maximize=True)]


def beside_cnmf(rank=10, n_init=20):
    def ours():
        adata = anndata.read_h5ad(path)
        return wf.gene_programs(adata, rank, n_init=n_init, random_state=0, device="cpu")

    with TemporaryDirectory() as folder, quietly():
        kang(os.environ["WARPFIT_DATA"]).write_h5ad(path := Path(folder, "kang.h5ad"))
        ms, result = call_ms(ours), ours()
        genes, *tables = by_cnmf(path, rank, n_init)
        peers = {
            name: median(timed(partial(by_cnmf, path, rank, n_init, workers))[0] for _ in range(3))
            for name, workers in {
                "cNMF": 1,
                "cNMF, a worker a thread": torch.get_num_threads(),
            }.items()
        }
    checked(len({*genes} ^ {*result.genes}), 0)
    found = correlations(result, *tables)
    error = checked(1 - found[result.stability >= STABLE].min(), 0.02)
    note = f"the same {len(genes):,} genes; least correlation of any programme {found.min():.3f}"
    title = f"gene programmes, Kang, k = {rank} × {n_init} starts, CPU"
    return Row(title, ms, peers, None, error, note)


def loss_beside_plain_fits(counts, result, ranks=(10, 15), n_init=10):
    """The mean error of some starts, over that which `wf.NMF`'s own iterations give them."""
    x = scipy.sparse.csr_array(counts.X if hasattr(counts, "X") else counts)
    x = x[:, result._starts.places] / result._starts.statistics.count_std[result._starts.places]
    source, settings = source_of(x.tocsr()), settings_of("cd", 2, 1e-4, 1000)
    placement = source.placement("float32", torch.device("cuda", 0), "highest", None)
    problem = Problem(operand_of(source, placement, 1, settings, 1000), settings)
    starts = [Start(rank, seed) for rank in ranks for seed in range(n_init)]
    ours, plain = (
        sum(usages_of(problem.operand, settings, f.components, False)[1] for f in fits)
        for fits in (each(problem, starts, Driver()) for each in (random_fits, _by_rank))
    )
    return ours / plain


def all_ranks(title, make):
    counts = make()
    find = partial(wf.gene_programs, counts, RANKS, random_state=0, device="cuda", progress=False)
    with quietly():
        ms, result = call_ms(find, 3 if counts.shape[0] < 10_000 else 1), find()
    excess = checked(loss_beside_plain_fits(counts, result) - 1, 1e-4)
    cases = {f"k = {k}": row for k, row in result.table.to_dict("index").items()}
    title = f"gene programmes, {title}, k = 5 to 15 × 100 starts"
    return Row(
        title, ms, error=excess, note="error: the excess over plain fits' error", cases=cases
    )


def watched(find):
    """The figures of one call. An iteration's are from those in which every start still runs."""
    fetched, intervals, fetch, stepper = [0], [], Conveyor.fetch, Ensemble.stepper

    def counted(conveyor, *arrays):
        fetched[0] += sum(array.nbytes for array in arrays if array.is_cpu)
        return fetch(conveyor, *arrays)

    def clocked(method, graphs):
        def step(count):
            before, is_whole = fetched[0], len(method.statuses) == method.n_init
            ms, _ = timed(partial(unclocked, count))
            intervals.extend([(ms / count, (fetched[0] - before) / count)] * is_whole)

        unclocked = stepper(method, graphs)
        return step

    torch.cuda.empty_cache()
    with patch.object(Conveyor, "fetch", counted), patch.object(Ensemble, "stepper", clocked):
        whole_ms, (peak, result) = timed(partial(peak_bytes, find))
    ms, size = map(median, zip(*intervals, strict=True))
    # What is reserved includes what earlier workloads have left, so run this one alone.
    memory = {"peak GB": peak / 1e9, "reserved GB": torch.cuda.max_memory_reserved() / 1e9}
    figures = {"iteration": ms, "copies": size / pinned_bytes_per_ms(), "copied GB": size / 1e9}
    return figures | memory | {"whole call": whole_ms, "error": result.table["error"].item()}


def a_million_cells(budget=10**9):
    counts = scipy.sparse.vstack([planted(100_000)] * 10, "csr")
    find = partial(wf.gene_programs, n_components=20, n_init=20, random_state=0, device="cuda")
    with quietly():
        for limit in (budget // 4, None):
            find(counts[:100_000], max_iter=20, max_memory=limit)
        streamed = watched(partial(find, counts, max_memory=budget))
        held = watched(partial(find, counts))
    checked(streamed["peak GB"], budget / 1e9)
    error = checked(abs(streamed["error"] / held["error"] - 1), 1e-3)
    title = "an iteration of gene programmes, 10⁶ cells, k = 20 × 20 starts, within 1 GB"
    floor, cases = max(streamed["copies"], held["iteration"]), {"streamed": streamed, "held": held}
    return Row(title, streamed["iteration"], {}, floor, error, cases=cases)


def kang_over_again(times=50):
    return scipy.sparse.vstack([KANG().X] * times, "csr")


GPU_WORKLOADS = {
    "programs-100000": partial(all_ranks, "100,000 cells", partial(planted, 100_000)),
    "programs-million": a_million_cells,
}
CPU_WORKLOADS = {}
if "WARPFIT_DATA" in os.environ:
    KANG = partial(kang, os.environ["WARPFIT_DATA"])
    GPU_WORKLOADS["programs-kang"] = partial(all_ranks, "Kang", KANG)
    GPU_WORKLOADS["programs-kang-50"] = partial(all_ranks, "Kang 50 times over", kang_over_again)
    if find_spec("cnmf"):
        CPU_WORKLOADS["programs-cpu"] = beside_cnmf
