"""Layered networks on a CPU: NumPy's products, and compiled loops for the rest.

PyTorch takes no part in a step. Its threads and those of NumPy's BLAS would wait for one another.
"""
