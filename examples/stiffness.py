"""Stiffness matrices K = V · Bᵀ D B for a million linear tetrahedra.

python examples/stiffness.py [ELEMENTS]
"""

import sys
from time import perf_counter

import torch

import warpfit as wf

count = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
device = "cuda" if torch.cuda.is_available() else "cpu"
kind = {"dtype": torch.float64, "device": device}

# Distorted copies of the unit tetrahedron, and the gradients of their four shape functions.
torch.manual_seed(0)
edges = torch.eye(3, **kind) + 0.2 * torch.rand(count, 3, 3, **kind)
volumes = wf.linalg.det(edges) / 6
reference = torch.cat([-torch.ones(3, 1, **kind), torch.eye(3, **kind)], 1)
gradients = wf.batched_gemm(wf.linalg.inv(edges), reference)  # one matrix shared by all

# B (6 x 12) turns the displacements of the nodes into strains: xx, yy, zz, yz, xz, xy.
b = torch.zeros(count, 6, 4, 3, **kind)
for strain, (i, j) in enumerate([(0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)]):
    b[:, strain, :, i], b[:, strain, :, j] = gradients[:, j], gradients[:, i]
b = b.flatten(2)

# D (6 x 6) turns strains into stresses: steel, in GPa, times each element's volume.
lame, shear = 121.0, 81.0
d = torch.diag(torch.tensor([2 * shear] * 3 + [shear] * 3, **kind))
d[:3, :3] += lame
d = volumes[:, None, None] * d

results = []
for name, multiply in (("warpfit", wf.batched_gemm), ("PyTorch", torch.bmm)):
    for _ in range(2):  # the first round compiles
        began = perf_counter()
        stiffness = multiply(b.mT, multiply(d, b))  # the transpose is not copied
        stiffness[-1, -1, -1].item()  # waits for the device
        seconds = perf_counter() - began
    results.append(stiffness)
    print(f"{name}: {count:,} matrices of 12 x 12 in {1000 * seconds:.1f} ms on {device}")

ours, theirs = results
print(f"relative difference: {torch.dist(ours, theirs) / theirs.norm():.1e}")
# Moving an element without deforming it takes no force.
shift = torch.tensor([1.0, 2, 3] * 4, **kind)
print(f"force of a rigid shift: {wf.gemv(ours.flatten(0, 1), shift).abs().max():.1e}")
