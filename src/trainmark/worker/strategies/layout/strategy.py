"""The strategy of a case that has a layout."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.distributed.tensor.placement_types import Shard
from torch.optim import Optimizer

from ...frameworks.pytorch.process_group import backend_timeout
from ...frameworks.pytorch.tensors import bit_sums, local_shard
from ...protocol import BadInputError
from ...workloads.large.decoder import Decoder
from ...workloads.large.experts import Experts
from ..base import WeightSummary
from ..fsdp import FullySharded
from ..known_optimizers import WEIGHT_BY_WEIGHT, require_one_of
from .meshes import meshes_of
from .pipeline import Pipeline

Weights = list[Any]


def _sharded_dims(weight: Any) -> tuple[int, ...]:
    """Return the dimensions of a weight's mesh along which ranks hold different parts of it."""
    return tuple(dim for dim, placement in enumerate(weight.placements) if not placement.is_replicate())


def _alike(weights: Iterable[Tensor]) -> list[Weights]:
    """Group weights that are spread over the same ranks. An operator takes tensors of only one mesh."""
    groups: dict[Any, Weights] = {}
    for weight in weights:
        groups.setdefault((getattr(weight, "device_mesh", None), _sharded_dims(weight)), []).append(weight)
    return list(groups.values())


class LaidOut(FullySharded):
    """Applies tensor and expert parallelism, cuts out this rank's pipeline stages, and shards with FSDP."""

    clips = True

    def wrap(self, module: nn.Module) -> nn.Module:
        assert self.spec.layout
        self._layout = layout = self.spec.layout
        self._meshes = meshes_of(layout, self.device.type, backend_timeout(self.spec))
        self._prepare(module)
        if layout.tp > 1:
            self._divide(module)
        if layout.pp == 1:
            self._shard(module)
            return module
        rows = self.spec.micro_batch or 1
        whole: Any = module  # only a `Decoder` has a pipeline
        count = self.spec.batch // rows
        cuts = layout.stages(len(whole.blocks), count)
        own = range(layout.pipeline_rank_of(dist.get_rank()), len(cuts), layout.pp)
        stages = {number: whole.stage(cuts[number]) for number in own}
        self.part.module = nn.ModuleList(stages.values())
        for stage in stages.values():
            self._shard(stage)
        self.details.update(schedule="interleaved 1F1B" if len(own) > 1 else "1F1B", micro_batches=count)
        return Pipeline(stages, self._meshes.pipeline, self.device, rows, count, layout.tp)

    def _divide(self, module: nn.Module) -> None:
        plan = self.tensor_parallel_plan
        parallelize_module(module, self._meshes.tensor, plan, src_data_rank=None)
        if plan and all(weight is local_shard(weight) for weight in module.parameters()):
            raise BadInputError(f"the tensor-parallel plan names no layer of the part: {', '.join(plan)}")

    def _shard(self, root: nn.Module) -> None:
        # A pipeline would gather the weights again for each micro-batch.
        options = {
            **self._precision_options(root),
            **({"reshard_after_forward": False} if self._layout.pp > 1 else {}),
        }
        for experts in [layer for layer in root.modules() if isinstance(layer, Experts)]:
            for name, weight in list(experts.named_parameters()) if self._layout.ep > 1 else ():
                spread = distribute_tensor(weight, self._meshes.expert, [Shard(0)], src_data_rank=None)
                experts.register_parameter(name, nn.Parameter(spread))
            fully_shard(experts, mesh=self._meshes.data_of_experts, **options)
        if isinstance(root, Decoder) and not root.is_tied:
            for table in filter(None, (root.embedding, root.head)):
                sharded: Any = fully_shard(table, mesh=self._meshes.data, **options)
                sharded.set_unshard_in_backward(False)  # its backward pass does not read the weight
                sharded._set_unshard_async_op(True)  # so its buffer is not kept in another stream's pool
        self._shard_blocks(root, self._meshes.data, options)
        if isinstance(root, Decoder) and root.head:  # gathered in that way, it overlaps only if asked to
            last_block: Any = list(root.blocks.values())[-1]
            last_block.set_modules_to_forward_prefetch([root.head])

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        groups = optimizer.param_groups
        self._groups = _alike(weight for weight in self.part.module.parameters() if weight.requires_grad)
        if len(self._groups) > 1:
            if self.part.has_own_optimizer:
                require_one_of(WEIGHT_BY_WEIGHT, optimizer, "--tp divides the optimizer's parameter groups")
            optimizer.param_groups = [
                {**group, "params": weights} for group in groups for weights in _alike(group["params"])
            ]
        if not self.part.has_own_optimizer and (group := groups[0]).get("fused") and "betas" in group:
            # Adam would make its moments after the first step, in cached blocks that later steps need whole.
            for weight in group["params"]:
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[weight].update(moments, step=torch.zeros((), device=self.device))
        layers = (layer for layer in self.part.module.modules() if isinstance(layer, Experts))
        self._expert_weights: Weights = [weight for layer in layers for weight in layer.parameters()]
        return optimizer

    def named_weights(self) -> dict[str, Tensor]:
        stages: Any = self.part.module if self._layout.pp > 1 else [self.part.module]
        return {name: weight for stage in stages for name, weight in stage.named_parameters()}

    def micro_batch(self, number: int, count: int) -> AbstractContextManager[Any]:
        if (
            self._layout.replicas > self._layout.shard
        ):  # the groups exchange only the sum of the micro-batches
            self._sharded[-1].set_requires_all_reduce(number == count)
        return nullcontext()

    def exchange(self, weights: list[Tensor]) -> None:
        layout = self._layout
        if self._expert_weights and layout.tp != layout.ep:
            # An expert's gradient is a sum over the replicas that sent it tokens. FSDP has divided it by the
            # ranks that hold that expert, which is another number.
            torch._foreach_mul_(
                [local_shard(weight.grad) for weight in self._expert_weights], layout.tp / layout.ep
            )
        gradients = [
            [local_shard(weight.grad) for weight in group if weight.grad is not None]
            for group in self._groups
        ]
        every = [gradient for group in gradients for gradient in group]
        if self.part.clip_norm is not None:
            torch._foreach_mul_(every, (self.part.clip_norm / (self._norm(gradients) + 1e-6)).clamp(max=1.0))
        if (limit := self.part.clip_value) is not None:
            torch._foreach_clamp_min_(every, -limit)
            torch._foreach_clamp_max_(every, limit)

    def _norm(self, gradients: list[list[Tensor]]) -> Tensor:
        """Return the norm of the whole model's gradient, from each group's shards on this rank."""
        square = torch.zeros((), device=self.device)
        for group, shards in zip(self._groups, gradients):
            parts = math.prod(group[0].device_mesh.size(dim) for dim in _sharded_dims(group[0]))
            copies = self._layout.ranks // self._layout.pp // parts
            if shards := [shard for shard in shards if shard.numel()]:
                square += torch.stack(torch._foreach_norm(shards)).square().sum() / copies
        dist.all_reduce(square)
        return square.sqrt()

    def summarise(self, weights: list[Tensor]) -> WeightSummary:
        """Add up the shards' sums, and gather no weight. Ranks then agree only if the replicas are equal."""
        rows = []
        for group in self._groups:
            shards = [local_shard(weight).detach() for weight in group]
            not_finite = torch.stack([~shard.isfinite().all() for shard in shards]).sum()
            row = torch.cat([bit_sums(shards), not_finite[None]])
            for dim in _sharded_dims(group[0]):
                dist.all_reduce(row, group=group[0].device_mesh.get_group(dim))
            rows.append(row.tolist())
        own = WeightSummary.of([row[:-1] for row in rows], weights, not any(row[-1] for row in rows))
        if self._layout.pp == 1:
            return own
        stages = torch.tensor(
            [int(own.checksum[:12], 16), own.parameters, not own.is_finite], device=self.device
        )
        dist.all_reduce(stages, group=self._meshes.pipeline.get_group())
        checksum, parameters, not_finite = stages.tolist()
        return WeightSummary(f"{checksum:016x}", parameters, not not_finite)

    def stop(self) -> bool:
        return False
