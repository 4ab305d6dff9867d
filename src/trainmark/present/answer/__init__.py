"""The sentences that answer what a run asked, and say how far to trust the answer."""
