"""Iterations on operands."""
