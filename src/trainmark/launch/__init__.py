"""Starts, watches and ends everything that runs in a stack."""
