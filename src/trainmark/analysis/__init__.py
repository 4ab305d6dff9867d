"""Pure functions from recorded trials to verdicts, rates, scores and findings."""
