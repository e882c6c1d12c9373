"""CP-ALS as users run it today, and as a careful PyTorch programmer would write it."""

import math

import tensorly as tl
import torch
from tensorly.decomposition import parafac


def random_factors(x, rank):
    return [torch.randn(size, rank, dtype=x.dtype, device=x.device) for size in x.shape]


def tensorly_sweeps(x, rank, sweeps):
    """On the same GPU, or on NumPy for a CPU tensor. With tol=0 it computes no errors."""
    with tl.backend_context("pytorch" if x.is_cuda else "numpy"):
        parts = [x, x.new_ones(rank), *random_factors(x, rank)]
        data, weights, *factors = parts if x.is_cuda else [part.numpy() for part in parts]
        return parafac(data, rank, init=(weights, factors), n_iter_max=sweeps, tol=0)


def tensorly_default(array, rank, seed):
    with tl.backend_context("pytorch"):
        weights, factors = parafac(torch.from_numpy(array).cuda(), rank, random_state=seed)
        return weights.cpu(), [factor.cpu() for factor in factors]


def khatri_rao(factors):
    product, *rest = factors
    for factor in rest:
        product = (product[:, None] * factor).flatten(0, 1)
    return product


def torch_mttkrp(x, factors, mode):
    """Third order, with no unfolded copy: one matrix product and one small contraction."""
    if mode < 2:
        return torch.einsum(["ijr,jr->ir", "ijr,ir->jr"][mode], x @ factors[2], factors[1 - mode])
    partial = (factors[0].T @ x.flatten(1)).view(-1, *x.shape[1:])
    return torch.einsum("rjk,jr->kr", partial, factors[1])


def torch_sweep(x, rank):
    """One sweep as a function: a dimension tree, two reads of `x`, no copy, no host waits."""
    factors = random_factors(x, rank)
    grams = [factor.T @ factor for factor in factors]
    cut = (x.ndim + 1) // 2
    matrix = x.view(math.prod(x.shape[:cut]), -1)

    def update(partial, modes):
        partial = partial.view(rank, *(x.shape[mode] for mode in modes))
        for mode in modes:
            others = [part for m in modes if m != mode for part in (factors[m], [m, 9])]
            product = torch.einsum(partial, [9, *modes], *others, [9, mode])
            normal = math.prod(gram for m, gram in enumerate(grams) if m != mode)
            factors[mode].copy_(torch.linalg.solve_ex(normal, product).result.T)
            torch.mm(factors[mode].T, factors[mode], out=grams[mode])

    def sweep():
        update(khatri_rao(factors[cut:]).T @ matrix.T, range(cut))
        if x.ndim == 3:  # cheaper than a Khatri-Rao matrix of two modes
            update(torch_mttkrp(x, factors, 2).T.contiguous(), [2])
        else:
            update(khatri_rao(factors[:cut]).T @ matrix, range(cut, x.ndim))

    return sweep
