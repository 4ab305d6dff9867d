"""DiT-B/2 (Peebles and Xie, 2022): a transformer learns the noise that was added to a latent image."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...workload import AdamW, Part, Trainer, Workload
from ..inputs import pictures
from ..transformer import SelfAttention, mlp, patches

CHANNELS, PATCH_SIDE, CLASSES, TIMES, FREQUENCIES = 4, 2, 1000, 1000, 128


def waves(positions: Tensor, count: int) -> Tensor:
    """Return sinusoidal embeddings of the positions: `count` cosines, then `count` sines."""
    angles = (
        positions[:, None]
        * (torch.arange(count, device=positions.device) * (-math.log(10_000) / count)).exp()
    )
    return torch.cat([angles.cos(), angles.sin()], 1)


def zeroed(inputs: int, outputs: int) -> nn.Linear:
    """Return a linear layer whose weights and bias start at zero."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Apply adaptive layer norm: normalise `x`, then scale and shift it."""
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention, self.mlp = SelfAttention(width, heads), mlp(width, "tanh")
        self.modulation = zeroed(width, 6 * width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, 2)
        x = torch.addcmul(x, gate, self.attention(modulate(x, shift, scale)))
        return torch.addcmul(x, mlp_gate, self.mlp(modulate(x, mlp_shift, mlp_scale)))


class Denoiser(nn.Module):
    """Predicts the noise in a latent image's patches, given the time step and the class."""

    places: Tensor

    def __init__(self, side: int, layers: int, width: int, heads: int) -> None:
        super().__init__()
        values, grid = CHANNELS * PATCH_SIDE**2, torch.arange(side // PATCH_SIDE)
        self.embedding, self.label = nn.Linear(values, width), nn.Embedding(CLASSES, width)
        self.time = nn.Sequential(nn.Linear(2 * FREQUENCIES, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.modulation, self.head = zeroed(width, 2 * width), zeroed(width, values)
        places = [waves(axis, width // 4) for axis in torch.cartesian_prod(grid, grid).t()]
        self.register_buffer("places", torch.cat(places, 1), persistent=False)

    def forward(self, noisy: Tensor, times: Tensor, labels: Tensor) -> Tensor:
        condition = F.silu(self.time(waves(times, FREQUENCIES)) + self.label(labels))[:, None]
        x = self.embedding(noisy) + self.places
        for block in self.blocks:
            x = block(x, condition)
        return self.head(modulate(x, *self.modulation(condition).chunk(2, 2)))


class Diffusion(Workload):
    def build(self) -> None:
        self.side, *shape = self.pick(full=(32, 12, 768, 12), small=(16, 4, 256, 4), tiny=(8, 2, 32, 2))
        learning_rate = self.pick(full=1e-4, small=3e-4, tiny=3e-3)
        self.model = Part(Denoiser(self.side, *shape), AdamW(lr=learning_rate, weight_decay=0.0))
        signal_variance = (1 - torch.linspace(1e-4, 0.02, TIMES)).cumprod(0)
        # The weights of the signal and of the noise at each time step.
        self.shares = torch.stack([signal_variance.sqrt(), (1 - signal_variance).sqrt()])[..., None, None]
        self.details.update(latent_side=self.side)

    def batches(self) -> list[tuple[Tensor, Tensor]]:
        drawn = (pictures(self.batch, self.side, CHANNELS, CLASSES) for _ in range(8))
        return [
            (patches(pixels.permute(0, 3, 1, 2) / 64 - 2, PATCH_SIDE), labels) for pixels, labels in drawn
        ]

    def step(self, batch: tuple[Tensor, Tensor], trainer: Trainer) -> int:
        latents, labels = batch
        times, noise = torch.randint(TIMES, (len(latents),), device=self.device), torch.randn_like(latents)
        signal_share, noise_share = self.shares[:, times]
        predicted_noise = self.model(signal_share * latents + noise_share * noise, times, labels)
        trainer.update(self.model, F.mse_loss(predicted_noise, noise))
        return len(latents)

    def _forward_step(self, batch: tuple[Tensor, Tensor]) -> int:
        latents, labels = batch
        self.model(latents, torch.randint(TIMES, (len(latents),), device=self.device), labels)
        return len(latents)
