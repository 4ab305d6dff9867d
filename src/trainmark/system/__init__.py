"""Judgements about a machine: which device to use, and what would go wrong."""
