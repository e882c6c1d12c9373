"""Gene modules of T-cell activation, and how often each recurs across random starts.

python examples/tcell_modules.py tcell_activation.npz

The data is by C. Rangel et al., Bioinformatics 20 (2004): `x` is genes x replicates x times, beside
`genes` and `time`, in hours.
"""

import sys

import numpy as np
import xarray as xr

import warpfit as wf

stored = np.load(sys.argv[1])
labels = {"gene": stored["genes"], "time": stored["time"]}
x = xr.DataArray(stored["x"], labels, ["gene", "replicate", "time"])

# The replicates are much alike, which leaves the components loosely fixed. So the fits need a
# small ridge, and a tight tolerance, before the starts agree.
options = {"center": "gene", "scale": "gene", "ridge": 0.01, "tol": 1e-8, "max_iter": 3000}
choice = wf.select_rank(x, range(1, 6), random_state=0, **options)
print(choice)

# The advice is cautious, since a third of the starts split the early response in another way.
# Rank 4 predicts better and separates it, so read its modules beside their recurrence.
model = choice.models[4]
modules = wf.gene_modules(model, mode="gene")
for component, module in modules.groupby("component"):
    peak = stored["time"][model.factors[2][:, component].argmax()]
    genes = ", ".join(f"{'+-'[row.loading < 0]}{row.gene}" for row in module.itertuples())
    print(f"peak at {peak:g} h, in {model.recurrence[component]:.0%} of the starts: {genes}")
wf.plot.factors(model).savefig("tcell_modules.png")
