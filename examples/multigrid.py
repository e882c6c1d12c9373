"""The coarse operator R·A·P of multigrid, for a heat equation whose conductivity changes.

python examples/multigrid.py [SIDE]      # SIDE² unknowns; SIDE is odd, from 3
"""

import sys
import warnings
from time import perf_counter

import scipy.sparse as sp
import torch

import warpfit as wf

side = int(sys.argv[1]) if sys.argv[1:] else 1023
if side < 3 or side % 2 == 0:
    sys.exit(__doc__)
warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")  # PyTorch's notices
device = "cuda" if torch.cuda.is_available() else "cpu"


def placed(matrix):
    x = sp.csr_array(matrix)
    return torch.sparse_csr_tensor(
        x.indptr, x.indices, x.data, x.shape, device=device, check_invariants=True
    )


def timed(name, step):
    step()  # the first call compiles
    began = perf_counter()
    result = step()
    result.values()[-1].item()  # waits for the device
    print(f"{name}: {1000 * (perf_counter() - began):.2f} ms on {device}")
    return result


# The five-point Laplacian, bilinear interpolation from every second node, and full weighting.
line = sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side))
linear = sp.diags_array([0.5, 1, 0.5], offsets=[-1, 0, 1], shape=(side, side)).tocsc()[:, 1::2]
bilinear = sp.kron(linear, linear, "csr")
a, p, r = placed(sp.kronsum(line, line, "csr")), placed(bilinear), placed(bilinear.T / 4)

coarse = timed("R·A·P", lambda: wf.spgemm(r, wf.spgemm(a, p)))
print(f"{a.shape[0]:,} unknowns became {coarse.shape[0]:,}")

# When only the values change, as at each step of a simulation, plans skip the symbolic work.
inner = wf.SpGEMMPlan(a, p)
outer = wf.SpGEMMPlan(r, inner(a, p))
conductivity = 2.5
warmer = a * conductivity
coarse = timed("R·A·P by plans", lambda: outer(r, inner(warmer, p)))
