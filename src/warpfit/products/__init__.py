"""The public products. They add conversion of arrays, checks and gradients to the ops."""
