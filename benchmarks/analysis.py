"""The choice of a rank, diagnostics, and gene modules."""

import os
import warnings
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean, median

import numpy as np
import tensorly
import torch
from tensorly.datasets import load_covid19_serology
from tensorly.decomposition import parafac

import warpfit as wf
from benchmarks.measure import Row, bytes_per_ms, call_ms, checked, timed
from benchmarks.programs import kang
from benchmarks.real import kinetic

RANKS, STARTS, FOLDS = range(1, 9), 10, 3


def planted_modules(shape, modules, members, noise, device):
    """Individuals × tissues × genes, where each module has genes of its own. And its factors."""
    rng = np.random.default_rng(0)
    genes = np.zeros((shape[2], modules))
    chosen = rng.permutation(shape[2])[: modules * members].reshape(members, modules)
    genes[chosen, range(modules)] = rng.choice([-1, 1], chosen.shape) * rng.uniform(
        0.5, 1.5, chosen.shape
    )
    parts = rng.standard_normal((shape[0], modules)), rng.random((shape[1], modules)), genes
    factors = [torch.tensor(part, dtype=torch.float32, device=device) for part in parts]
    x = torch.einsum("ir,jr,kr->ijk", *factors).contiguous()
    torch.manual_seed(0)
    return x.add_(torch.randn_like(x), alpha=noise * float(x.square().mean().sqrt())), factors


def worst_congruence(found, planted):
    unit = partial(torch.nn.functional.normalize, dim=0)
    cosines = torch.stack([unit(a).T @ unit(b) for a, b in zip(found, planted, strict=True)])
    return float(cosines.prod(0).abs().amax(0).min())


def gene_modules():
    x, planted = planted_modules((800, 20, 20_000), 20, 200, 0.3, "cuda")
    fit = partial(wf.cp, x, 20, n_init=STARTS, center=2, random_state=0, progress=False)
    ms, model = call_ms(fit, 3), fit()
    least = 1 - checked(1 - worst_congruence(model.factors, planted), 0.05)
    listed = wf.gene_modules(model, mode=2)
    right = planted[2].any(1).cpu().numpy()[listed.gene].sum()

    def peer(starts):
        with tensorly.backend_context("pytorch"):
            centred = x - x.mean((0, 1))
            options = {"init": "random", "return_errors": True}
            fits = [parafac(centred, 20, random_state=seed, **options) for seed in range(starts)]
        return min(fits, key=lambda fit: fit[1][-1])[0], sum(len(fit[1]) for fit in fits)

    peer(1)
    peer_ms, (best, sweeps) = timed(partial(peer, STARTS))
    note = (
        f"least congruence {least:.4f}, TensorLy's {worst_congruence(best.factors, planted):.4f} "
        f"in {sweeps} sweeps; {right} of 4000 genes listed, and {len(listed) - right} others"
    )
    return Row("gene modules, 800 × 20 × 20,000, 10 starts", ms, {"TensorLy": peer_ms}, note=note)


def tensorly_loop(x, starts):
    """At its defaults, on the folds alone. Returns each rank's held-out error."""
    folds, errors = np.random.default_rng(0).integers(FOLDS, size=x.shape), np.zeros(len(RANKS))
    for (place, rank), fold in product(enumerate(RANKS), range(FOLDS)):
        mask = tensorly.tensor(folds != fold, **tensorly.context(x))
        fits = [parafac(x * mask, rank, mask=mask, init="random", random_state=s) for s in starts]
        squares = [(x - tensorly.cp_to_tensor(fit)) ** 2 for fit in fits]
        errors[place] += float((min(squares, key=lambda s: (s * mask).sum()) * (1 - mask)).sum())
    return np.sqrt(errors / float((x**2).sum()))


def rank_on_covid(device):
    x = np.asarray(load_covid19_serology().tensor)
    select = partial(wf.select_rank, x, RANKS, random_state=0, device=device, progress=False)
    with warnings.catch_warnings(action="ignore"):
        ms, choice = call_ms(select, 3), select()
    checked(choice.table["train_error"][3], 0.46971 + 1e-4)
    with tensorly.backend_context("numpy" if device == "cpu" else "pytorch"):
        placed = x if device == "cpu" else torch.tensor(x, device=device)
        parafac(placed, 2, init="random", n_iter_max=3)
        peer_ms, errors = timed(partial(tensorly_loop, placed, range(STARTS)))
    note = f"rank {choice.rank}; TensorLy's lowest error is at {RANKS[errors.argmin()]}"
    peers = {"TensorLy": peer_ms}
    return Row(f"select_rank, COVID-19, 8 ranks × 10 × 3, {device}", ms, peers, note=note)


def ranks_found():
    def found(seed):
        rng, rank = np.random.default_rng(seed), 2 + seed % 5
        draw = rng.random if seed % 2 else rng.standard_normal
        x = np.einsum("ir,jr,kr->ijk", *(draw((size, rank)) for size in rng.integers(15, 41, 3)))
        x += 0.1 * np.sqrt(np.mean(x**2)) * rng.standard_normal(x.shape)
        return wf.select_rank(x, RANKS, random_state=seed).rank == rank

    ms, right = timed(lambda: sum(map(found, range(20))))
    checked(20 - right, 0)
    return Row("select_rank, planted tensors", ms / 20, note=f"{right} of 20 planted ranks")


def ranks_of_real_data():
    amino = wf.read(Path(os.environ["WARPFIT_DATA"], "tensors/amino_acids.npz"))
    seen = np.broadcast_to(np.arange(250, 451)[:, None] > np.arange(240, 301) + 10, amino.shape)
    counts = kang(os.environ["WARPFIT_DATA"])
    genes = counts[:, wf.gene_programs(counts, 1, n_top_genes=1000, n_init=2).genes].X.toarray()
    select = partial(wf.select_rank, ranks=RANKS, progress=False)
    jobs = {
        "amino acids": partial(select, amino),
        "amino acids, non-negative": partial(select, amino, nonnegative=True),
        "amino acids, masked and non-negative": partial(select, amino, nonnegative=True, mask=seen),
        "COVID-19 serology": partial(select, np.asarray(load_covid19_serology().tensor)),
        "Kang, NMF": partial(
            select, genes / genes.std(0, ddof=1), ranks=[3, 6, 9, 12], model="nmf"
        ),
    }
    cases = {}
    for name, job in jobs.items():
        with warnings.catch_warnings(action="ignore"):
            times, choices = zip(
                *(timed(partial(job, random_state=s)) for s in range(10)), strict=True
            )
        cases[name] = {"ms": median(times), "ranks": [choice.rank for choice in choices]}
    return Row("select_rank, real data, ten seeds", cases["amino acids"]["ms"], cases=cases)


def halves_beside_one_fit(device):
    """On as many random starts as each half has. The slowest start sets a call's time, so a time
    is the mean of five seeds.
    """

    def mean_ms(fit):
        return mean(call_ms(partial(fit, random_state=seed), 3) for seed in range(5))

    size, rank = (600, 16) if device == "cuda" else (120, 8)
    jobs = {
        "COVID-19 serology, rank 2": (np.asarray(load_covid19_serology().tensor), 2, {}),
        "kinetic, missing cells, non-negative, rank 4": (kinetic(), 4, {"nonnegative": True}),
        f"planted {size}³, rank {rank}": (
            planted_modules((size,) * 3, rank, size // rank, 0.1, device)[0],
            rank,
            {},
        ),
    }
    cases = {}
    for name, (x, rank, options) in jobs.items():
        options |= {"n_init": STARTS, "device": device, "progress": False}
        with warnings.catch_warnings(action="ignore"):
            ms = mean_ms(partial(wf.split_half, x, rank, **options))
            one = mean_ms(partial(wf.cp, x, rank, init="random", **options))
        cases[name] = {"split_half": ms, "one fit": one, "ratio": ms / one}
    return Row(f"split_half, {device}", ms, {"one fit": one}, cases=cases)


def diagnosis(size=1000, rank=32):
    x = planted_modules((size,) * 3, rank, size // rank, 0.1, "cuda")[0]
    model = wf.cp(x, rank, init="random", max_iter=6, tol=0, random_state=0)
    cases = {
        f"mode {mode}": {"ms": call_ms(partial(wf.diagnose, model, x, mode=mode))}
        for mode in range(3)
    }
    error = abs(
        wf.diagnose(model, x, mode=1).attrs["explained_variance"] - model.explained_variance
    )
    x[x > x[0].quantile(0.9)] = torch.nan
    cases["with missing cells"] = {"ms": call_ms(partial(wf.diagnose, model, x, mode=0))}
    floor, title = 2 * x.nbytes / bytes_per_ms(), f"diagnose, {size}³, rank {rank}"
    return Row(title, cases["mode 0"]["ms"], {}, floor, checked(error, 1e-6), cases=cases)


GPU_WORKLOADS = {
    "rank-covid": partial(rank_on_covid, "cuda"),
    "gene-modules": gene_modules,
    "split-half": partial(halves_beside_one_fit, "cuda"),
    "diagnose": diagnosis,
}
CPU_WORKLOADS = {
    "rank-covid-cpu": partial(rank_on_covid, "cpu"),
    "rank-found": ranks_found,
    "split-half-cpu": partial(halves_beside_one_fit, "cpu"),
}
if "WARPFIT_DATA" in os.environ:
    CPU_WORKLOADS["rank-real"] = ranks_of_real_data
