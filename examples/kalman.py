"""Track many objects at once, each with its own Kalman filter and its own sensor.

python examples/kalman.py [FILTERS [STEPS]]
"""

import sys
from time import perf_counter

import torch

import warpfit as wf

count = int(sys.argv[1]) if sys.argv[1:] else 50_000
steps = int(sys.argv[2]) if sys.argv[2:] else 30
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

# A state is a position and a velocity in space. A sensor reads the position, with correlated noise.
motion = torch.eye(6, device=device) + torch.ones(3, device=device).diag(3)
jolt = torch.diag(torch.tensor([0, 0, 0, 0.02, 0.02, 0.02], device=device))
blur = torch.eye(3, device=device) + 0.3 * torch.rand(count, 3, 3, device=device)
motion_noise, sensor_noise = jolt @ jolt.T, blur @ blur.mT

truth, readings = torch.randn(count, 6, 1, device=device), []
for _ in range(steps):
    truth = motion @ truth + jolt @ torch.randn_like(truth)
    readings.append(truth[:, :3] + blur @ torch.randn(count, 3, 1, device=device))
start = torch.zeros(count, 6, 1, device=device)
uncertainty = torch.eye(6, device=device).repeat(count, 1, 1)


def step(mean, covariance, reading, multiply, solve):
    mean = multiply(motion, mean)
    covariance = multiply(multiply(motion, covariance), motion.T) + motion_noise
    gain = solve(covariance[:, :3, :3] + sensor_noise, covariance[:, :3]).mT
    mean = mean + multiply(gain, reading - mean[:, :3])
    return mean, covariance - multiply(gain, covariance[:, :3])


# With no check, neither solve waits for the GPU.
WAYS = {
    "warpfit": (wf.batched_gemm, lambda a, b: wf.linalg.solve(a, b, check=False)),
    "PyTorch": (torch.matmul, lambda a, b: torch.linalg.solve_ex(a, b).result),
}
errors = {}
for name, way in WAYS.items():
    step(start, uncertainty, readings[0], *way)[0].sum().item()  # the first call compiles
    mean, covariance, began = start, uncertainty, perf_counter()
    for reading in readings:
        mean, covariance = step(mean, covariance, reading, *way)
    errors[name] = (mean - truth)[:, :3].square().mean().sqrt().item()  # waits for the device
    ms = 1000 * (perf_counter() - began) / steps
    print(f"{name}: {ms:.2f} ms a step of {count:,} filters on {device}, error {errors[name]:.3f}")

sensor_error = (readings[-1] - truth[:, :3]).square().mean().sqrt().item()
expected = covariance[:, :3, :3].diagonal(0, 1, 2).mean().sqrt().item()
print(f"the filters expect an error of {expected:.3f}; that of one reading is {sensor_error:.3f}")
