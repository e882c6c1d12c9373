"""A user's array, mask and labels become checked tensors, once."""
