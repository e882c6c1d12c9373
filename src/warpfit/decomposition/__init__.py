"""Decompositions and their models."""
