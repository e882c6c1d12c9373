"""The workloads of NMF."""

import os
import warnings
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import torch
from sklearn.decomposition import NMF as ScikitNMF
from sklearn.exceptions import ConvergenceWarning

import warpfit as wf
from benchmarks.measure import Row, call_ms, checked, distance, read_ms, sweep_ms, timed

TINY = 1e-12


def planted(samples, features, rank, dtype=torch.float32):
    """Uniform factors, plus Gaussian noise of a tenth of their product's norm, clipped at 0."""
    torch.manual_seed(0)
    rand = partial(torch.rand, dtype=dtype, device="cuda")
    x = rand(samples, rank) @ rand(rank, features)
    return x.add_(torch.randn_like(x), alpha=0.1 * float(x.square().mean().sqrt())).clamp_(min=0)


def scattered(samples, features, fill):
    """CSR with 32-bit indices, and counts from 1 to 9."""
    torch.manual_seed(0)
    slabs = (torch.rand(1000, features, device="cuda") < fill for _ in range(samples // 1000))
    rows = [(slab.sum(1), slab.nonzero()[:, 1].int()) for slab in slabs]
    lengths, columns = map(torch.cat, zip(*rows, strict=True))
    pointers = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    values = torch.randint_like(columns, 1, 10, dtype=torch.float32)
    return torch.sparse_csr_tensor(pointers, columns, values, (samples, features))


# Multiplicative updates in careful PyTorch, on W and on H transposed. Each works in place.


def euclidean(x, transposed, w, h):
    w.div_(torch.mm(w, h.T @ h).add_(TINY)).mul_(x @ h)
    h.div_(torch.mm(h, w.T @ w).add_(TINY)).mul_(transposed @ w)


def divergence(x, transposed, w, h):
    """The factors are floored, which spares the usual pass that adds ε to W @ H."""
    model = torch.mm(w, h.T)
    w.mul_(torch.div(x, model, out=model) @ h).div_(h.sum(0)).clamp_(min=TINY)
    torch.mm(w, h.T, out=model)
    h.mul_(torch.div(x, model, out=model).T @ w).div_(w.sum(0)).clamp_(min=TINY)


def divergence_to_compile(x, w, h):
    """With no `out=`, so that the compiler may fuse what it can."""
    w.mul_((x / (w @ h.T)) @ h / h.sum(0)).clamp_(min=TINY)
    h.mul_((x / (w @ h.T)).T @ w / w.sum(0)).clamp_(min=TINY)


def transpose(x):
    if x.layout == torch.strided:
        return x.T
    x = x.to_sparse_csc()
    arrays = (x.ccol_indices().int(), x.row_indices().int(), x.values())
    return torch.sparse_csr_tensor(*arrays, x.shape[::-1])


def random_factors(x, rank):
    return [torch.rand(size, rank, dtype=x.dtype, device=x.device) + 0.1 for size in x.shape]


def agreement(x, rank, peer, beta_loss):
    """Of two multiplicative iterations with the peer's in float64."""
    w, h = random_factors(x, rank)
    model = wf.NMF(rank, init="custom", solver="mu", beta_loss=beta_loss, tol=0, max_iter=2)
    found = model.fit_transform(x, W=w, H=h.T)
    wide, w, h = x.double(), w.double(), h.double()
    for transposed in [transpose(wide)] * 2:
        peer(wide, transposed, w, h)
    return checked(distance(found.double(), w), 1e-5)


def iteration(x, rank, solvers, beta_loss="frobenius", n_init=1, lengths=(10, 210)):
    peer = euclidean if beta_loss == "frobenius" else divergence
    error = agreement(x, rank, peer, beta_loss)
    step = partial(peer, x, transpose(x))
    layouts = [*product(*[(f, f.T.contiguous().T) for f in random_factors(x, rank)])]
    peers = {"PyTorch": min(call_ms(partial(step, *factors), 3, calls=10) for factors in layouts)}
    if peer is divergence:
        torch.compiler.reset()
        step = partial(torch.compile(divergence_to_compile, dynamic=False), x)
        peers["torch.compile"] = min(call_ms(partial(step, *f), 3, calls=10) for f in layouts)
    peers = {name: n_init * ms for name, ms in peers.items()}
    peer_ms = min(peers.values())

    def fit(solver, iterations):
        options = {"solver": solver, "beta_loss": beta_loss, "n_init": n_init, "tol": 0}
        return wf.NMF(rank, max_iter=iterations, random_state=0, **options).fit(x)

    times = {solver: sweep_ms(partial(fit, solver), *lengths, repeats=3) for solver in solvers}
    cases = {solver: {"ms": ms, "ratio": peer_ms / ms} for solver, ms in times.items()}
    dense = x.layout == torch.strided
    title = f"NMF iteration, {x.shape[0]} x {x.shape[1]}{'' if dense else ' sparse'}, rank {rank}"
    title += f", {beta_loss}, {str(x.dtype).removeprefix('torch.')}"
    note = ""
    if n_init > 1:
        whole = call_ms(partial(fit, solvers[0], 200), 3)
        note = f"{n_init} starts; a whole call of 200 iterations {whole:.0f} ms"
    floor = 2 * read_ms(x) if dense and x.nbytes > 10**8 else None
    return Row(title, max(times.values()), peers, floor, error, note, cases=cases)


def dense(shape, rank, solvers, dtype=torch.float32, **options):
    return iteration(planted(*shape, rank, dtype), rank, solvers, **options)


def sparse():
    x = scattered(200_000, 20_000, 0.03)
    row = iteration(x, 20, ["cd", "mu"], lengths=(10, 70))

    def fit(iterations):
        return wf.NMF(20, solver="mu", beta_loss=1, tol=0, max_iter=iterations).fit(x)

    row.cases["mu, kullback-leibler"] = {"ms": sweep_ms(fit, 10, 70, repeats=1)}
    row.note = f"a whole call of 10 iterations {timed(partial(fit, 10))[0]:.0f} ms"
    return row


def missing():
    x, rank = planted(50_000, 2_000, 20), 20
    observed = torch.rand_like(x) > 0.2
    zeroed, weights, (w, h) = x * observed, observed.float(), random_factors(x, rank)
    x[~observed] = torch.nan

    def peer():
        w.div_(((w @ h.T).mul_(weights) @ h).add_(TINY)).mul_(zeroed @ h)
        h.div_(((w @ h.T).mul_(weights).T @ w).add_(TINY)).mul_(zeroed.T @ w)

    def fit(solver, iterations):
        return wf.NMF(rank, solver=solver, tol=0, max_iter=iterations).fit(x)

    found = wf.NMF(init="custom", solver="mu", tol=0, max_iter=1).fit_transform(x, W=w, H=h.T)
    peer()
    error = checked(distance(found, w), 1e-5)
    cd_ms, mu_ms = (sweep_ms(partial(fit, solver), 10, 60, 3) for solver in ("cd", "mu"))
    title = "NMF iteration, 50000 x 2000, 20 % NaN, rank 20, mu"
    peers = {"PyTorch": call_ms(peer, calls=10)}
    return Row(title, mu_ms, peers, 2 * read_ms(x), error, cases={"cd": {"ms": cd_ms}})


def whole_call(title, x, rank, repeats, device):
    """Both default calls, and ours cut short where it reaches the peer's loss."""

    def fit(kind, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            return kind(rank, random_state=0, **options).fit(x)

    ours_there = partial(wf.NMF, device=device)
    runs = [timed(partial(fit, ScikitNMF)) for _ in range(repeats)]
    peer_ms, peer = median(ms for ms, _ in runs), runs[0][1]
    ours, norm = fit(ours_there), np.linalg.norm(x)
    checked(ours.reconstruction_err_, peer.reconstruction_err_)
    residual = np.linalg.norm(x - ours.transform(x) @ ours.components_)
    error = checked(abs(residual / ours.reconstruction_err_ - 1), 1e-9)
    enough = next(
        n
        for n in (1, 2, 3, 5, 10, 15, 20, 30, 40, 50, 60, 80, 100, 200)
        if fit(ours_there, tol=0, max_iter=n).reconstruction_err_ <= peer.reconstruction_err_
    )
    default_ms = call_ms(partial(fit, ours_there), 3)
    short_ms = call_ms(partial(fit, ours_there, tol=0, max_iter=enough), 3)
    cases = {
        "scikit-learn": {"iterations": peer.n_iter_, "error": peer.reconstruction_err_ / norm},
        "default": {"iterations": ours.n_iter_, "error": ours.reconstruction_err_ / norm},
        "to equal loss": {"iterations": enough, "ms": short_ms, "ratio": peer_ms / short_ms},
    }
    return Row(
        f"NMF default call, {title}",
        default_ms,
        {"scikit-learn": peer_ms},
        None,
        error,
        cases=cases,
    )


def planted_call(scaled):
    """scikit-learn's start and stop depend on the data's unit, so it gets two."""
    x = planted(50_000, 5_000, 32, torch.float64)
    x = (x / x.max() if scaled else x).cpu().numpy()
    return whole_call(f"50000 x 5000 float64 NumPy, largest value {x.max():.3g}", x, 32, 1, "cuda")


def faces():
    x = np.load(Path(os.environ["WARPFIT_DATA"]) / "images/cbcl_faces.npz")["x"]
    return whole_call("CBCL faces, CPU", x.reshape(len(x), -1) / 255, 49, 3, "cpu")


LARGE, SMALL, KL = (50_000, 5_000), (10_304, 400), {"beta_loss": "kullback-leibler"}
GPU_WORKLOADS = {
    "nmf-large": partial(dense, LARGE, 32, ["cd", "mu"]),
    "nmf-large-kl": partial(dense, LARGE, 32, ["mu"], **KL),
    "nmf-small": partial(dense, SMALL, 49, ["cd", "mu"], lengths=(10, 2010)),
    "nmf-small-kl": partial(dense, SMALL, 49, ["mu"], lengths=(10, 2010), **KL),
    "nmf-sparse": sparse,
    "nmf-restarts": partial(dense, (50_000, 2_000), 10, ["cd", "mu"], n_init=32),
    "nmf-missing": missing,
    "nmf-odd": partial(dense, (7_001, 23_003), 75, ["cd", "mu"]),
    "nmf-odd-kl": partial(dense, (7_001, 23_003), 75, ["mu"], lengths=(10, 60), **KL),
    "nmf-float64": partial(dense, LARGE, 32, ["cd"], torch.float64, lengths=(10, 110)),
    "nmf-float64-kl": partial(dense, LARGE, 32, ["mu"], torch.float64, lengths=(10, 60), **KL),
    "nmf-call": partial(planted_call, False),
    "nmf-call-scaled": partial(planted_call, True),
}
CPU_WORKLOADS = {"nmf-cpu": faces} if "WARPFIT_DATA" in os.environ else {}
