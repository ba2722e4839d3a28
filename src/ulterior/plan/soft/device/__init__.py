"""The soft sweeps on a GPU: `plan.equations` under JAX. All but `runtime` import JAX."""
