"""Support vector machines: the duals of all pairs of classes, side by side."""
