"""CP by alternating least squares, for any operand and any number of models side by side."""
