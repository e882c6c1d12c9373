"""Findings from many fits."""
