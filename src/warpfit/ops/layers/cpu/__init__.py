"""Layered networks on a CPU: BLAS for dense products, and NumPy or Numba for the rest."""
