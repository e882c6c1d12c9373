"""Compiled loops for the CPU, their SIMD vectors and their threads."""
