"""Users' arrays and labels, the operands that solvers work on, and the model container."""
