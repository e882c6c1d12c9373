import torch

THREADS = 64
GROWING = 1.01  # a ratio that is worth a lift
FARTHEST = 2  # the largest ratio that is extrapolated
# The least loading, where the data's mean is 1. Products of four are still normal numbers.
LEAST = {torch.float32: 1e-9, torch.float64: 1e-16}
