"""Tucker models: a start by ST-HOSVD, then sweeps of HOOI or of its non-negative form."""
