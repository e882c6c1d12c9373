"""Devices, compilation, graph replay, precision, memory and progress."""
