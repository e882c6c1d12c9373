"""Learn the two spirals with and without selective neurons.

python examples/two_spirals.py [EPOCHS [TURNS]]

TURNS is at most 3, and fewer are learnt sooner. The picture goes to two_spirals.png.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import warpfit as wf

epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
turns = int(sys.argv[2]) if len(sys.argv) > 2 else 3

# Lang and Witbrock's task: 97 points on three turns, and their mirror image through the origin.
steps = np.arange(32 * turns + 1)
angles, radii = steps * np.pi / 16, 6.5 * (104 - steps) / 104
spiral = np.column_stack([radii * np.sin(angles), radii * np.cos(angles)])
x, y = np.vstack([spiral, -spiral]), np.repeat([0, 1], len(spiral))

plane = np.stack(np.meshgrid(*[np.linspace(-7, 7, 300)] * 2), -1).reshape(-1, 2)
figure, axes = plt.subplots(1, 2, figsize=(7, 3.9), layout="constrained")
mistakes = {}
for panel, (name, selective) in zip(axes, [("MBP", True), ("BP", False)], strict=True):
    model = wf.MBPClassifier((30, 10), selective=selective, max_iter=epochs, early_stopping=False)
    mistakes[name] = (model.set_params(random_state=0).fit(x, y).predict(x) != y).sum()
    title = f"{name}: {mistakes[name]} of {len(y)} wrong"
    print(title)
    chances = model.predict_proba(plane)[:, 1].reshape(300, 300)
    panel.imshow(chances, extent=(-7, 7, -7, 7), origin="lower", cmap="RdBu", vmin=-1, vmax=2)
    panel.scatter(*x.T, c=y, s=12, cmap="RdBu")
    panel.set_title(title)
    panel.axis("off")
figure.savefig("two_spirals.png", dpi=90)
