"""From checked input to its operand."""
