"""`spillover bench`: measurements of a running server, a store, one batch and the kernels."""
