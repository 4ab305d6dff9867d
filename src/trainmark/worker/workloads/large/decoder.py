"""A decoder of the Llama, Mistral, Qwen or Mixtral kind, which returns its loss.

The queries, keys and values are one product, and so are the MLP's gate and content. Their rows are grouped so
that any equal cut, as tensor parallelism makes, leaves whole heads, and each gate beside its content.
"""

from __future__ import annotations

import copy
import functools
import math
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ...frameworks.pytorch import compat
from ...frameworks.pytorch.recomputation import RecomputingBlock, keeping_products
from ...llm.architecture import Architecture
from ..language.gpt import rotate
from .chunked_loss import SoftmaxLoss, output_loss
from .experts import Mixture
from .word_table import OutputLayer, WordTable

_recomputed = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def _recomputed_but_for_product(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call a function that ends in a product, and keep only its inputs and that product for backward."""
    if compat.is_compiling():  # the compiler would repeat the product too, wherever backward reads it
        return _recomputed(function, *arguments, context_fn=keeping_products)
    return _recomputed(function, *arguments)  # which stops repeating just before the product


def _call(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return function(*arguments)


def rotary_table(model: Architecture, sequence: int) -> Tensor:
    """Return the cosines and sines for `rotate`, each as (positions, 1, 1, head width)."""
    half = model.head_width // 2
    frequencies = model.rope_base ** (-torch.arange(half, device="cpu") / half)
    if model.rope_scaling:  # Llama 3.1 slows the long waves, and blends into the short ones
        factor, low, high, original = model.rope_scaling
        kept = ((original * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / factor)
    angles = torch.arange(sequence, device="cpu")[:, None, None, None] * frequencies
    return torch.stack([torch.cat([angles.cos()] * 2, -1), torch.cat([-angles.sin(), angles.sin()], -1)])


class Norm(nn.Module):
    def __init__(self, width: int, model: Architecture) -> None:
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.empty(width)), model.norm_epsilon

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # the kernel sums in fp32 without a copy in fp32
            return compat.rms_norm(x, self.weight, self.epsilon)


class Block(RecomputingBlock):
    """Attention and an MLP.

    Selective recomputation keeps the output of attention and of every product. It repeats only the norms, the
    activation, and under tensor parallelism the gathering of a product's input.
    """

    def __init__(self, model: Architecture) -> None:
        super().__init__()
        self.group, self.head_width = model.heads // model.key_heads, model.head_width
        self.slice_width = model.hidden // model.mlp_slices
        self.attention_norm, self.mlp_norm = Norm(model.width, model), Norm(model.width, model)
        self.qkv = nn.Linear(model.width, model.qkv_width, bias=model.has_qkv_bias)
        self.query_norm, self.key_norm = (
            Norm(model.head_width, model) if model.has_qk_norm else nn.Identity() for _ in range(2)
        )
        self.out = nn.Linear(model.heads * model.head_width, model.width, bias=model.has_output_bias)
        if model.experts:
            self.mixture = Mixture(model)
        else:
            self.up = nn.Linear(model.width, 2 * model.hidden, bias=False)
            self.down = nn.Linear(model.hidden, model.width, bias=False)

    def _attend(self, qkv: Tensor, turns: Tensor) -> Tensor:
        query, key, value = qkv.unflatten(2, (-1, self.group + 2, self.head_width)).split(
            [self.group, 1, 1], 3
        )
        query, key = rotate(self.query_norm(query), *turns), rotate(self.key_norm(key), *turns)
        # A view of the values would keep the unrotated queries and keys for backward too.
        heads = (part.flatten(2, 3).transpose(1, 2) for part in (query, key, value.contiguous()))
        return compat.causal_attention(*heads).transpose(1, 2).flatten(2)

    def _narrow(self, wide: Tensor) -> Tensor:
        gate, content = wide.unflatten(2, (-1, 2, self.slice_width)).unbind(3)
        return self.down((F.silu(gate) * content).flatten(2))

    def _layers(self, x: Tensor, turns: Tensor, routes: Tensor | None) -> Tensor:
        run = _recomputed_but_for_product if self.recompute == "selective" else _call
        x = x + self.out(self._attend(run(lambda x: self.qkv(self.attention_norm(x)), x), turns))
        if routes is not None:
            return x + self.mixture(self.mlp_norm(x), routes, run)
        return x + run(self._narrow, run(lambda x: self.up(self.mlp_norm(x)), x))

    def forward(self, x: Tensor, turns: Tensor, routes: Tensor | None) -> Tensor:
        return (_recomputed if self.recompute == "full" else _call)(self._layers, x, turns, routes)


class Decoder(nn.Module):
    """The whole model, or one stage of a pipeline. Activations have the type of `turns`."""

    turns: Tensor
    routes: Tensor | None

    def __init__(self, model: Architecture, turns: Tensor, routes: Tensor | None) -> None:
        super().__init__()
        self.width, self.is_tied = model.width, model.is_tied
        self.embedding: WordTable | None = WordTable(model.words, model.width)
        self.blocks = nn.ModuleDict({str(number): Block(model) for number in range(model.layers)})
        self.norm: nn.Module | None = Norm(model.width, model)
        self.head = None if model.is_tied else OutputLayer(model.words, model.width)
        self.softmax = SoftmaxLoss()
        self.register_buffer("turns", turns, persistent=False)
        self.register_buffer("routes", routes, persistent=False)

    def forward(self, x: Tensor, targets: Tensor | None) -> Tensor:
        """Return the loss, or without targets the logits. A stage before the last returns its activations."""
        if self.embedding:
            x = self.embedding(x).to(self.turns.dtype)
        for block in self.blocks.values():
            x = block(x, self.turns, self.routes)
        if not self.norm:
            return x
        if targets is None:
            table = self.head or self.embedding
            assert table
            return F.linear(self.norm(x), table.weight)
        if self.head:
            return self.head(self.norm(x), targets, self.softmax)
        assert self.embedding
        return output_loss(self.norm(x), self.embedding.weight, targets, self.softmax)

    def stage(self, layers: range) -> Decoder:
        """Return the part of the model that has these layers. Its weights keep their names."""
        stage = copy.copy(self)
        vars(stage).update(
            {name: copy.copy(value) for name, value in vars(self).items() if isinstance(value, dict)}
        )
        stage.blocks = nn.ModuleDict({str(number): self.blocks[str(number)] for number in layers})
        if layers.start > 0:
            stage.embedding = None
        if layers.stop < len(self.blocks):
            stage.norm = stage.head = None
        return stage

    def examples(self, rows: int, tp: int) -> tuple[Tensor, Tensor]:
        """Return tensors without data that are like this stage's input and output for a micro-batch."""
        sequence, like = self.turns.shape[1], functools.partial(torch.empty, device="meta")
        between = like(rows, sequence // tp, self.width, dtype=self.turns.dtype, requires_grad=True)
        return (
            like(rows, sequence, dtype=torch.int64) if self.embedding else between,
            like(1, requires_grad=True) if self.norm else between,
        )
