"""Dense, masked, sparse, streamed and sharded data, as solvers see it."""
