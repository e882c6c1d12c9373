"""Train a Tucker network on MNIST with no backward pass, after Liu et al. (2022).

python examples/mnist_forward_only.py mnist.npz [EPOCHS [POPULATION]]

The file has `x_train`, `y_train`, `x_test` and `y_test`. It takes seconds on a GPU. On a CPU, ask
for a population of 16, or an epoch takes minutes. The settings were chosen on a validation split:
`python -m benchmarks nes-settings`.
"""

import sys

import numpy as np
import torch
from torch import nn

import warpfit as wf

stored, epochs = np.load(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 25
population = int(sys.argv[3]) if len(sys.argv) > 3 else 1024
device = "cuda" if torch.cuda.is_available() else "cpu"
x, x_test = (torch.tensor(stored[name], device=device) / 255 for name in ("x_train", "x_test"))
y, y_test = (torch.tensor(stored[name], device=device).long() for name in ("y_train", "y_test"))

torch.manual_seed(0)
first = wf.nn.TuckerLinear((28, 28), (16, 32), rank=(16, 16, 16, 28))
network = nn.Sequential(nn.Flatten(), first, nn.ReLU(), nn.Linear(512, 10)).to(device)
ratio = (785 * 512 + 513 * 10) / sum(p.numel() for p in network.parameters())
print(f"{ratio:.2f} times fewer parameters than the dense 784-512-10")

# With a loss for each sample, the noise goes on the layers' outputs.
loss_fn = nn.CrossEntropyLoss(reduction="none", label_smoothing=0.1)
optimiser = wf.nn.NES(network, loss_fn, population=population, sigma=0.02, lr=3e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * len(x.split(256)))
for epoch in range(epochs):
    for rows in torch.randperm(len(x), device=device).split(256):
        loss = optimiser.step(x[rows], y[rows])
        schedule.step()
    with torch.no_grad():
        accuracy = (network(x_test).argmax(1) == y_test).float().mean().item()
    print(f"epoch {epoch + 1}: loss {loss:.3f}, test accuracy {accuracy:.2%}")
