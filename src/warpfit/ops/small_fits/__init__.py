"""Whole sweeps of small fits on a CPU, each in one compiled call.

There the calls to PyTorch would cost more than the arithmetic. A model's sweeps need no Python,
so threads can take a model each.
"""
