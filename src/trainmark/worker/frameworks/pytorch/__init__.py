"""Training and verification in PyTorch."""
