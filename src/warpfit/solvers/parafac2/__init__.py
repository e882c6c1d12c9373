"""PARAFAC2, X_k ≈ P_k B diag(a_k) Cᵀ, by ALS on the slices' projections P_kᵀ X_k.

Those are never formed. With the slices stacked in one matrix X, a sweep takes two products: Z = X C
and Uᵀ X, where U stacks P_k B diag(a_k). All else needs only the small Gram matrix of each Z_k.
"""
