"""Support vector machines: the duals of all pairs of classes and their folds, side by side."""
