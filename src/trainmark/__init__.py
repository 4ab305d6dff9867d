"""Benchmarks deep-learning training, with evidence and uncertainty for every number."""

__version__ = "0.1.0"
