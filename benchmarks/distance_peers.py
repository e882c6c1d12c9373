"""k-means, a batch SOM and an RBF network in plain PyTorch, and checks of an SVM in float64."""

from itertools import combinations

import numpy as np
import torch


def members(x, centres, rows):
    """The sums and counts of the samples nearest to each centre, taking `rows` at a time."""
    norms = centres.square().sum(1)
    labels = torch.cat(
        [torch.addmm(norms, b, centres.T, alpha=-2).argmin(1) for b in x.split(rows)]
    )
    counts = x.new_zeros(len(centres)).index_add_(0, labels, x.new_ones(len(x)))
    return torch.zeros_like(centres).index_add_(0, labels, x), counts[:, None]


def lloyd_round(x, centres, rows):
    sums, counts = members(x, centres, rows)
    return torch.where(counts > 0, sums / counts, centres)


def flash_rounds(x, centres, rounds):
    from flashlib.primitives.kmeans import flash_kmeans

    return flash_kmeans(x, len(centres), max_iters=rounds, init_centroids=centres[None].clone())


def som_epoch(x, units, grid_squares, radius):
    sums, counts = members(x, units, len(x))
    near = (grid_squares / (-2 * radius**2)).exp()
    return near @ sums / (near @ counts)


def rbf_fit(x, y, count, rounds):
    """From random samples, which is the cheapest start. It returns a function that predicts."""
    centres = x[torch.randperm(len(x), device=x.device)[:count]]
    for _ in range(rounds):
        centres = lloyd_round(x, centres, len(x))
    variances = torch.cdist(centres, centres).topk(4, largest=False).values[:, 1:].square().mean(1)

    def units(x):
        values = torch.cdist(x, centres).square_().div_(-2 * variances).exp_()
        return torch.nn.functional.pad(values, (0, 1), value=1).double()

    values = units(x)
    normal = values.T @ values
    normal.diagonal()[:-1] += 1e-3
    right = values.T @ torch.nn.functional.one_hot(y).double()
    weights = torch.cholesky_solve(right, torch.linalg.cholesky(normal))
    return lambda x: (units(x) @ weights).argmax(1)


def gaussian_sums(x, vectors, coefficients, gamma):
    blocks = x.split(max((1 << 27) // len(vectors), 1))
    return torch.cat(
        [torch.cdist(b, vectors).square_().mul_(-gamma).exp_() @ coefficients for b in blocks]
    )


def dual_objectives(model, gamma, device):
    """Of each pair of classes, for our SVC or scikit-learn's with a Gaussian kernel."""
    vectors = torch.tensor(model.support_vectors_, device=device).double()
    coefficients = torch.tensor(model.dual_coef_, device=device)
    spans = np.split(np.arange(len(vectors)), model.n_support_.cumsum()[:-1])
    found = []
    for (i, first), (j, second) in combinations(enumerate(spans), 2):
        beta = torch.cat([coefficients[j - 1, first], coefficients[i, second]])
        both = vectors[np.r_[first, second]]
        found.append(float(beta.abs().sum() - beta @ gaussian_sums(both, both, beta, gamma) / 2))
    return np.array(found)


def tube_objective(model, y, gamma, device):
    """The dual objective of our SVR or scikit-learn's, with a Gaussian kernel."""
    vectors = torch.tensor(model.support_vectors_, device=device).double()
    beta = torch.tensor(model.dual_coef_[0], device=device)
    pull = beta.new_tensor(y[model.support_]) - gaussian_sums(vectors, vectors, beta, gamma) / 2
    return float(beta @ pull - model.epsilon * beta.abs().sum())


def optimality_gap(model, x, y, device):
    """Of two classes, from scratch. At most `tol` at a solution."""
    x, signs = torch.tensor(x, device=device).double(), torch.tensor(2.0 * y - 1, device=device)
    beta, support = torch.zeros_like(signs), torch.tensor(model.support_, device=device)
    beta[support] = torch.tensor(model.dual_coef_[0], device=device)
    slope = signs - gaussian_sums(x, x[support], beta[support], model.kernel_["gamma"])
    rising, falling = beta < model.C * (signs > 0), beta > -model.C * (signs < 0)
    return float(slope[rising].max() - slope[falling].min())
