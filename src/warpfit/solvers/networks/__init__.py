"""Training of layered networks, and of populations of Multiple Back-Propagation networks."""
