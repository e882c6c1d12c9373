"""The public face of the ops: any kind of array, checks and gradients."""
