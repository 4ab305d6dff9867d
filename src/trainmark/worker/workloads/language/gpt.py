"""A Llama-style decoder, trained whole or through low-rank adapters (Hu et al., 2021)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...frameworks.pytorch import compat
from ...workload import AdamW, Part, Trainer, Workload
from ..inputs import generated_text

ADAPTER_RANK = 16


class Shape(NamedTuple):
    """The dimensions of a decoder. `words` is the vocabulary size, and `tokens` the sequence length."""

    words: int
    tokens: int
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return compat.rms_norm(x, self.weight, 1e-5)


def rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """Apply rotary position embeddings to pairs of values that are half a head apart.

    The first half of `sines` is negated.
    """
    return torch.addcmul(x * cosines, x.roll(x.shape[-1] // 2, -1), sines)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.counts, self.head = [shape.heads, shape.key_heads, shape.key_heads], shape.width // shape.heads
        self.before_attention, self.before_mlp = RmsNorm(shape.width), RmsNorm(shape.width)
        self.inward: nn.Module = nn.Linear(shape.width, sum(self.counts) * self.head, bias=False)
        self.outward: nn.Module = nn.Linear(shape.width, shape.width, bias=False)
        self.up = nn.Linear(shape.width, 2 * shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        query, key, value = (
            self.inward(self.before_attention(x)).unflatten(2, (-1, self.head)).split(self.counts, 2)
        )
        query, key = (rotate(heads, *turns.to(heads.dtype)) for heads in (query, key))
        mixed = compat.causal_attention(*(heads.transpose(1, 2) for heads in (query, key, value)))
        x = x + self.outward(mixed.transpose(1, 2).flatten(2))
        gate, content = self.up(self.before_mlp(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * content)


class Decoder(nn.Module):
    turns: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.words, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm, self.head = RmsNorm(shape.width), nn.Linear(shape.width, shape.words, bias=False)
        half = shape.width // shape.heads // 2
        angles = torch.arange(shape.tokens)[:, None, None] * 10_000 ** (-torch.arange(half) / half)
        turns = [angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], 2)]
        self.register_buffer("turns", torch.stack(turns), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.turns)
        return self.head(self.norm(x))


class Gpt(Workload):
    def build(self) -> None:
        self.shape = self.pick(
            full=Shape(32_000, 2048, 22, 2048, 5632, 32, 4),
            small=Shape(4_000, 256, 4, 256, 704, 8, 2),
            tiny=Shape(64, 16, 2, 32, 48, 4, 2),
        )
        with self.device:  # a billion weights take a CPU many seconds to initialise
            model = self.adapt(Decoder(self.shape))
        learning_rate = self.pick(full=1e-4, small=1e-3, tiny=3e-3)
        self.model = Part(model, AdamW(lr=learning_rate, betas=(0.9, 0.95), weight_decay=0.1), clip_norm=1.0)
        self.details.update(words=self.shape.words, tokens_per_sequence=self.shape.tokens)

    def adapt(self, model: Decoder) -> Decoder:
        """Return the model to train. Subclasses override this to change it."""
        return model

    def batches(self) -> list[tuple[Tensor, Tensor]]:
        rows = (self.batch, self.shape.tokens + 1)
        texts = [generated_text(self.shape.words, rows[0] * rows[1]).view(rows) for _ in range(32)]
        return [(text[:, :-1].contiguous(), text[:, 1:].flatten()) for text in texts]

    def step(self, batch: tuple[Tensor, Tensor], trainer: Trainer) -> int:
        tokens, targets = batch
        trainer.update(self.model, F.cross_entropy(self.model(tokens).flatten(0, 1), targets))
        return tokens.numel()

    def _forward_step(self, batch: tuple[Tensor, Tensor]) -> int:
        self.model(tokens := batch[0])
        return tokens.numel()


class Adapted(nn.Module):
    """A frozen linear layer with a trainable low-rank adapter (LoRA)."""

    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen
        self.narrow = nn.Linear(frozen.in_features, ADAPTER_RANK, bias=False)
        self.widen = nn.Linear(ADAPTER_RANK, frozen.out_features, bias=False)
        nn.init.zeros_(self.widen.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.widen(self.narrow(x))


class Lora(Gpt):
    """Freezes the decoder, and trains adapters on its attention projections."""

    casts_frozen_layers = True

    def adapt(self, model: Decoder) -> Decoder:
        for block in model.requires_grad_(False).blocks:
            for name in ("inward", "outward"):
                setattr(block, name, Adapted(getattr(block, name)))
        return model
