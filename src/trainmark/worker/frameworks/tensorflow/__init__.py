"""Runs a traced network with `tf.function`."""
