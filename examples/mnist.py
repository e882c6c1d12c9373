"""Classify MNIST with and without pre-training, show learnt filters, and restore occluded digits.

python examples/mnist.py mnist.npz [EPOCHS]

The file has `x_train`, `y_train`, `x_test` and `y_test`. It takes seconds on a GPU; on a CPU,
ask for 5 epochs. The picture goes to mnist.png.
"""

import sys
from time import perf_counter

import matplotlib.pyplot as plt
import numpy as np

import warpfit as wf

stored, epochs = np.load(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 30
train, test = (stored[name].reshape(-1, 784) / 255 for name in ("x_train", "x_test"))

accuracies = {}
for pretrain in (None, "rbm", "autoencoder"):
    began = perf_counter()
    model = wf.MLPClassifier((512, 256), dropout=0.3, max_iter=epochs, tol=0, random_state=0)
    model.set_params(pretrain=pretrain, pretrain_iter=min(epochs, 10)).fit(train, stored["y_train"])
    accuracies[pretrain] = model.score(test, stored["y_test"])
    print(f"pretrain={pretrain}: {accuracies[pretrain]:.2%} in {perf_counter() - began:.1f} s")

rbm = wf.RBM(256, n_iter=epochs, alpha=0.03, random_state=0).fit(train)
autoencoder = wf.DenoisingAutoencoder(
    (512,), activation="logistic", noise_level=0.6, alpha=0.03, n_iter=epochs, random_state=0
).fit(train)

digits = test[:16]
occluded = digits.reshape(-1, 28, 28).copy()
occluded[:, np.arange(28) % 7 < 3] = 0
occluded = occluded.reshape(-1, 784)
restored = autoencoder.reconstruct(occluded)
errors = [
    np.linalg.norm(images - digits) / np.linalg.norm(digits) for images in (occluded, restored)
]
print("error of occluded digits {:.2f}, and of restored ones {:.2f}".format(*errors))


def strip(images):
    """16 to a row."""
    return np.vstack([np.hstack(row) for row in images.reshape(-1, 16, 28, 28)])


def shaded(filters):
    return 0.5 + filters[:32] / (2 * abs(filters[:32]).max(1, keepdims=True))


panels = {
    "RBM filters": shaded(rbm.components_),
    "autoencoder filters": shaded(autoencoder.coefs_[0].T),
    "test digits, occluded, and restored": np.vstack([digits, occluded, restored]),
}
figure, axes = plt.subplots(3, figsize=(8, 4.5), height_ratios=[2, 2, 3], layout="constrained")
for panel, (title, images) in zip(axes, panels.items(), strict=True):
    panel.imshow(strip(images), cmap="gray", vmin=0, vmax=1)
    panel.set_title(title, fontsize=10)
    panel.axis("off")
figure.savefig("mnist.png", dpi=100)
