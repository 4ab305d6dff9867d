"""BERT-base (Devlin et al., 2018) as a masked language model."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...workload import AdamW, Part, Trainer, Workload
from ..inputs import generated_text
from ..transformer import SelfAttention, mlp

MASK, MASKED_SHARE = 0, 0.15
WORDS_MULTIPLE = 8  # tensor cores need a vocabulary size that is a multiple of this


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention, self.mlp, self.dropout = SelfAttention(width, heads), mlp(width), nn.Dropout(0.1)
        self.after_attention, self.after_mlp = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.after_attention(x + self.dropout(self.attention(x)))
        return self.after_mlp(x + self.dropout(self.mlp(x)))


class Encoder(nn.Module):
    def __init__(self, words: int, tokens: int, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.padding = -words % WORDS_MULTIPLE
        self.embedding.weight = nn.Parameter(F.pad(self.embedding.weight.detach(), (0, 0, 0, self.padding)))
        self.places = nn.Parameter(0.02 * torch.randn(tokens, width))
        blocks = (Block(width, heads) for _ in range(layers))
        self.body = nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.1), *blocks)
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.bias = nn.Parameter(torch.zeros(words))

    def forward(self, tokens: Tensor, masked: Tensor) -> Tensor:
        """Return logits for the masked positions only. `masked` indexes the flattened batch."""
        x = self.body(self.embedding(tokens) + self.places).flatten(0, 1).index_select(0, masked)
        bias = F.pad(self.bias, (0, self.padding), value=-torch.inf)  # so padded words have probability 0
        return F.linear(self.head(x), self.embedding.weight, bias)


class Bert(Workload):
    def build(self) -> None:
        shape = self.pick(
            full=(30_522, 512, 12, 768, 12), small=(4_000, 128, 4, 256, 4), tiny=(64, 16, 2, 16, 2)
        )
        self.words, self.tokens = shape[:2]
        self.model = Part(
            Encoder(*shape), AdamW(lr=self.pick(full=1e-4, small=3e-4, tiny=3e-3)), clip_norm=1.0
        )
        self.details.update(words=self.words, tokens_per_sequence=self.tokens)

    def _draw(self) -> tuple[Tensor, Tensor, Tensor]:
        text = 1 + generated_text(self.words - 1, self.batch * self.tokens)
        positions = torch.rand(self.batch, self.tokens).argsort(1)[:, : round(MASKED_SHARE * self.tokens)]
        masked = (positions + self.tokens * torch.arange(self.batch)[:, None]).flatten()
        return text.index_fill(0, masked, MASK).view(self.batch, -1), masked, text[masked]

    def batches(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        return [self._draw() for _ in range(32)]

    def split(self, batch: tuple[Tensor, Tensor, Tensor], start: int, stop: int) -> tuple[Tensor, ...]:
        tokens, masked, targets = super().split(batch, start, stop)
        return tokens, masked - start * self.tokens, targets

    def step(self, batch: tuple[Tensor, Tensor, Tensor], trainer: Trainer) -> int:
        tokens, masked, targets = batch
        trainer.update(self.model, F.cross_entropy(self.model(tokens, masked), targets))
        return tokens.numel()

    def _forward_step(self, batch: tuple[Tensor, Tensor, Tensor]) -> int:
        tokens, masked, _ = batch
        self.model(tokens, masked)
        return tokens.numel()
