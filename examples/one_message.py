"""A strategy of your own: `trainmark run vgg_cifar --ranks 2 --strategy ddp,examples/one_message.py`."""

import torch
import torch.distributed as dist

from trainmark.api import Strategy


class OneMessage(Strategy):
    """All gradients in one all-reduce after backward, which hides nothing."""

    def exchange(self, weights):
        for weight in weights:
            if weight.grad is None:  # another rank may have used it
                weight.grad = torch.zeros_like(weight)
        message = torch.cat([weight.grad.flatten() for weight in weights]) / dist.get_world_size()
        dist.all_reduce(message)
        for weight, mean in zip(weights, message.split([weight.numel() for weight in weights])):
            weight.grad.copy_(mean.view(weight.shape))
