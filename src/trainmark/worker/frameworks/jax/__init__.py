"""Runs a traced network with `jax.jit` and Optax."""
