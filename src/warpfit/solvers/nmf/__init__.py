"""Non-negative matrix factorisation of an operand: x ≈ WH, with W stored as (rank, samples)."""
