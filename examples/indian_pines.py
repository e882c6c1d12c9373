"""Compress the Indian Pines hyperspectral image (Baumgardner, Biehl and Landgrebe, CC BY 3.0).

python examples/indian_pines.py      # needs TensorLy, which carries the image
"""

import numpy as np
from matplotlib.figure import Figure
from tensorly.datasets import load_indian_pines

import warpfit as wf

image = np.asarray(load_indian_pines().tensor, "float32")  # 145 x 145 pixels, 200 bands

# Either give the ranks, or give the error and let it choose them.
models = [wf.tucker(image, (20, 20, 10)), wf.tucker(image, rel_error=0.03)]
shown = {"the image": image}
for model in models:
    numbers = model.core.size + sum(factor.size for factor in model.factors)
    title = f"rank {model.rank}: {image.size / numbers:.0f} times smaller"
    print(f"{title}, relative error {model.rel_error:.5f}")
    shown[title] = model.to_dense()

figure = Figure(figsize=(12, 4.3), layout="constrained")
band = 29
for axes, (title, cube) in zip(figure.subplots(1, 3), shown.items(), strict=True):
    axes.imshow(cube[..., band], vmin=image[..., band].min(), vmax=image[..., band].max())
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig("indian_pines.png")
wf.save(models[-1], "indian_pines.safetensors")
print("wrote indian_pines.png and indian_pines.safetensors")
