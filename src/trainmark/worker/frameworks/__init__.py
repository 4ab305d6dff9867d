"""One package for each framework that can train a workload."""
