"""What a user's own workload imports. This module needs PyTorch."""

from .worker.data.images import Images
from .worker.protocol import UnsupportedError
from .worker.workload import SGD, Adam, AdamW, Part, Trainer, Workload

__all__ = ["SGD", "Adam", "AdamW", "Images", "Part", "Trainer", "UnsupportedError", "Workload"]
