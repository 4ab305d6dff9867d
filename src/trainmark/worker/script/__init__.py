"""Measures an unchanged training script, by hooking the steps of its optimizers."""
