"""Time warpfit beside its peers: `python -m benchmarks [NAME…]`."""
