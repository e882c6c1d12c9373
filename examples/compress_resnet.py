"""Halve a pretrained ResNet-18, and then fine-tune the small copy to answer as the original does.

python examples/compress_resnet.py [STEPS [PICTURE…]]

It needs `pip install timm`, and downloads timm/resnet18.a1_in1k (Wightman et al., Apache 2.0).
With no pictures it crops scikit-learn's two photographs. That shows the method, but a useful
network needs pictures of all that it is to recognise.
"""

import random
import sys

import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.nn.functional import kl_div

import warpfit as wf

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100
batches = min(steps, 16)  # for the compression
paths = sys.argv[2:] or load_sample_images().filenames
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
random.seed(0)  # timm draws its crops from this one

original = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
original.to(device, memory_format=torch.channels_last)
crop = timm.data.create_transform(160, is_training=True)


def batch(size):
    """Random crops, and the original's log-probabilities for them."""
    pictures = (Image.open(paths[i]).convert("RGB") for i in torch.randint(len(paths), (size,)))
    x = torch.stack([crop(picture) for picture in pictures]).to(device)
    with torch.no_grad():
        return x, original(x).log_softmax(1)


def divergence(x, expected):
    return kl_div(smaller(x).log_softmax(1), expected, reduction="batchmean", log_target=True)


smaller, table = wf.nn.compress(original, ratio=2, data=(batch(16)[0] for _ in range(batches)))
sizes = [sum(p.numel() for p in network.parameters()) for network in (original, smaller)]
print(table.to_string(index=False), f"{sizes[0]:,} parameters became {sizes[1]:,}", sep="\n")

unseen = batch(32)
before = divergence(*unseen).item()
optimiser = torch.optim.Adam(smaller.parameters(), 1e-5)
for _ in range(steps):
    optimiser.zero_grad()
    divergence(*batch(8)).backward()
    optimiser.step()
after = divergence(*unseen).item()
print(f"divergence from the original on other crops: {before:.2f}, then {after:.2f}")
