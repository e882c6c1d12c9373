"""The layer-wise training engine: layers, the steps that train them, and the loop of epochs."""
