"""Find the spectra of three amino acids in the fluorescence of five mixtures.

    python examples/amino_acids.py amino_acids.npz

The file has `x`: 5 samples x 201 emission x 61 excitation wavelengths, measured by C. Andersson and
R. Bro (Bro 1997, https://doi.org/10.1016/S0169-7439(97)00032-4).
"""

import sys

import numpy as np
import xarray as xr

import warpfit as wf

axes = {
    "sample": [*"ABCDE"],
    "emission, nm": np.arange(250, 451),
    "excitation, nm": np.arange(240, 301),
}
x = xr.DataArray(wf.read(sys.argv[1]), axes)
x = x.where(x["emission, nm"] > x["excitation, nm"] + 10)  # the rest is scattered light
x = x.dropna("emission, nm", how="all")

choice = wf.select_rank(x, range(2, 5), nonnegative=True, random_state=0)
model = choice.models[choice.rank]
peaks = model.loadings("emission, nm").idxmax()
print(choice, peaks, wf.diagnose(model, x, mode="sample"), sep="\n\n")
wf.plot.factors(model, modes=[1, 2, 0]).savefig("amino-acids.png", dpi=110)
