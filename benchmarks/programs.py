"""Gene programmes from raw counts, beside cNMF where that is installed."""

import io
import os
import warnings
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import anndata
import numpy as np
import pandas as pd
import scipy.sparse
import torch
from scipy.optimize import linear_sum_assignment
from threadpoolctl import threadpool_limits

import warpfit as wf
from benchmarks.measure import Row, call_ms, checked, timed

RANKS, STABLE = range(5, 16), 0.9
quietly = partial(warnings.catch_warnings, action="ignore")


def kang(folder):
    """Blood cells, of which the last half had interferon-beta."""
    stored = np.load(path := Path(folder, "genes/kang_ifnb_counts.npz"))
    counts = scipy.sparse.csr_matrix(scipy.sparse.load_npz(path), dtype=np.float32)
    obs = pd.DataFrame({"stimulated": stored["stimulated"]}).rename(index="cell{}".format)
    return anndata.AnnData(counts, obs, pd.DataFrame(index=stored["genes"]))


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


def all_ranks(title, make):
    counts = make()
    find = partial(wf.gene_programs, counts, RANKS, random_state=0, device="cuda", progress=False)
    with quietly():
        find(n_init=2, max_iter=10)
        ms, result = timed(find)
    cases = {f"k = {k}": row for k, row in result.table.to_dict("index").items()}
    return Row(f"gene programmes, {title}, k = 5 to 15 × 100 starts", ms, cases=cases)


GPU_WORKLOADS = {"programs-100000": partial(all_ranks, "100,000 cells", partial(planted, 100_000))}
CPU_WORKLOADS = {}
if "WARPFIT_DATA" in os.environ:
    KANG = partial(kang, os.environ["WARPFIT_DATA"])
    GPU_WORKLOADS["programs-kang"] = partial(all_ranks, "Kang", KANG)
    if find_spec("cnmf"):
        CPU_WORKLOADS["programs-cpu"] = beside_cnmf
