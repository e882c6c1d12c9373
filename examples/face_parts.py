"""Learn parts of faces from the CBCL images (MIT Center for Biological and Computational Learning).

python examples/face_parts.py cbcl_faces.npz      # its array x is (faces, height, width)
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import warpfit as wf

faces = wf.read(sys.argv[1], key="x")
x = faces.reshape(len(faces), -1)

model = wf.NMF(49)
usages = model.fit_transform(x)
rel_error = model.reconstruction_err_ / np.linalg.norm(x)
print(f"relative error {rel_error:.4f} after {model.n_iter_} iterations")


def sheet(rows):
    """The first 49 as a 7 x 7 grid of images, each scaled to its brightest pixel."""
    images = (rows / rows.max(1, keepdims=True))[:49].reshape(7, 7, *faces.shape[1:])
    return np.block([[np.pad(image, 1, constant_values=1) for image in row] for row in images])


some = slice(None, None, len(x) // 49)
shown = {
    "faces": x[some],
    "the 49 parts": model.components_,
    "sums of parts": model.inverse_transform(usages[some]),
}
figure = Figure(figsize=(9.6, 3.5), layout="constrained")
for axes, (title, rows) in zip(figure.subplots(1, 3), shown.items(), strict=True):
    axes.imshow(sheet(rows), cmap="gray")
    axes.set_title(title)
    axes.set_axis_off()
figure.savefig("face_parts.png")
print("wrote face_parts.png")
