"""Trains a large language model of any `Architecture`, in any layout."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel

from ...frameworks.pytorch import devices, float8
from ...protocol import FP8, UnsupportedError
from ...workload import AdamW, Part, Trainer, Workload
from ..inputs import generated_text
from .decoder import Decoder, rotary_table
from .experts import balanced_routes, routing_imbalance
from .word_table import ByWords

_BATCHES = 8


class Llm(Workload):
    splits_exactly = True

    def build(self) -> None:
        spec = self._spec
        assert spec.architecture
        self.shape, self.sequence = spec.architecture, spec.sequence
        if spec.precision == FP8 and self.sequence % 16:
            raise UnsupportedError(
                f"fp8 needs a sequence that is a multiple of 16 tokens, not {self.sequence}"
            )
        routes = None
        if self.shape.experts:  # a tensor-parallel rank routes its own part of each sequence
            routes = balanced_routes(self.shape, self.sequence, spec.seed).chunk(spec.tp)[
                self._rank % spec.tp
            ]
            self.details["routing_imbalance"] = routing_imbalance(routes, self.shape.experts)
        turns = rotary_table(self.shape, self.sequence).to(
            devices.HALF_TYPES.get(spec.precision, torch.float32)
        )
        with torch.device("meta"):
            model = Decoder(self.shape, turns, routes)
            if spec.precision == FP8:
                float8.convert(model.blocks, leaving="router")
        if spec.forward_only:  # only an optimizer needs the weights in fp32
            model.to(turns.dtype)
        optimizer = AdamW(lr=self.pick(full=1e-4, small=1e-3, tiny=3e-3), betas=(0.9, 0.95), weight_decay=0.1)
        self.model = Part(model, optimizer, clip_norm=1.0, blocks=[*model.blocks.values(), model.softmax])
        self.details.update(
            words=self.shape.words, tokens_per_sequence=self.sequence, layers=self.shape.layers
        )

    def tensor_parallel_plan(self, part: Part) -> dict[str, Any]:
        """Divide the products by heads and hidden units, and all between them by positions."""
        by_position, by_head = (SequenceParallel(sequence_dim=dim, use_local_output=True) for dim in (1, 2))
        inward, outward = ColwiseParallel(input_layouts=Shard(1)), RowwiseParallel(output_layouts=Shard(1))
        block = {"attention_norm": by_position, "qkv": inward, "out": outward, "mlp_norm": by_position}
        if self.shape.has_qk_norm:
            block.update(query_norm=by_head, key_norm=by_head)
        if self.shape.experts:
            block["mixture.router"] = SequenceParallel(sequence_dim=0, use_local_output=True)
        else:
            block.update(up=inward, down=outward)
        return {
            "embedding": ByWords(),
            **{f"blocks.*.{name}": style for name, style in block.items()},
            "norm": by_position,
            **({} if self.shape.is_tied else {"head": ByWords()}),
        }

    def _text(self, step: int, row: int) -> Tensor:
        """Return a sequence of the global batch, which is the same in every layout."""
        torch.default_generator.manual_seed(self._spec.seed + 1 + step + _BATCHES * row)
        return generated_text(self.shape.words, self.sequence + 1)

    def batches(self) -> list[tuple[Tensor, Tensor]]:
        first = self._placement.process * self.batch
        texts = [
            torch.stack([self._text(step, first + row) for row in range(self.batch)])
            for step in range(_BATCHES)
        ]
        return [(text[:, :-1].contiguous(), text[:, 1:].contiguous()) for text in texts]

    def step(self, batch: tuple[Tensor, Tensor], trainer: Trainer) -> int:
        tokens, targets = batch
        trainer.update(self.model, self.model(tokens, targets=targets)[0])
        return tokens.numel()

    def _forward_step(self, batch: tuple[Tensor, Tensor]) -> int:
        self.model(tokens := batch[0], targets=None)
        return tokens.numel()
