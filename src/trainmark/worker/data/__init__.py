"""Data sets: recognised by content, prepared once, read as NumPy batches."""
