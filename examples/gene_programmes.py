"""Find gene programmes in blood cells (PBMC, from 10x Genomics) by consensus NMF.

python examples/gene_programmes.py pbmc68k_reduced.npz   # x (genes, cells), genes and labels
"""

import sys
from collections import Counter

import numpy as np

import warpfit as wf

file = np.load(sys.argv[1])
x = file["x"].T  # cells x genes
x = x / x.std(0)  # or the most expressed genes would decide everything

result = wf.consensus_nmf(x, 6, n_init=50, random_state=0)
print(result)
markers = []
for k, programme in enumerate(result.components):
    # The genes that set it apart from the other programmes.
    lead = programme - np.delete(result.components, k, 0).max(0)
    markers.append(file["genes"][np.argsort(-lead)[:6]].tolist())
    types = Counter(file["labels"][result.labels == k].tolist())
    print(f"\nprogramme {k}, stability {result.stability[k]:.2f}:", *markers[k])
    print("  leads in", ", ".join(f"{count} {name}" for name, count in types.most_common(3)))
