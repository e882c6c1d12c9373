"""Counts where least squares misleads: one common kind of event hides two rare ones.

    python examples/rare_events.py

The made-up data counts calls by district, hour and type. A count's variance is its mean, so the
noise of the common calls outweighs all the rare ones. Least squares spends its components on that
noise. The Poisson loss weighs each cell by what it can tell.
"""

import numpy as np

import warpfit as wf

rng = np.random.default_rng(0)
hours = np.exp(-(((np.arange(24)[:, None] - [13, 2, 21]) / [4, 2, 2]) ** 2))
districts, types = rng.gamma(2, 0.5, (40, 3)), np.kron(np.eye(3), rng.uniform(0.5, 1, (4, 1)))
planted = [districts, hours, types]
calls = rng.poisson(np.einsum("r,ir,jr,kr->ijk", [200, 1, 1], *planted))

given = {"n_init": 8, "random_state": 0}
models = {
    "least squares": wf.cp(calls, 3, nonnegative=True, tol=1e-5, **given),
    "Poisson": wf.cp(calls, 3, loss="poisson", **given),
}
found = {name: wf.match(planted, model).congruence for name, model in models.items()}
for name, congruence in found.items():
    print(f"{name}: its match with the common and the two rare kinds is {congruence.round(2)}")
