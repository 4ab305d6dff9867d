"""Finds the rows of each embedding table that some rank looked up. All other rows have a zero gradient."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .forward_order import hookable

_MAX_ROW_SHARE = 0.8  # of a table's rows; with more, the whole table is sent


def _is_plain_embedding(module: nn.Module) -> bool:
    """Return whether the module has only a table, of which its first argument names the rows to read."""
    names = [name for name, _ in module.named_parameters(recurse=False)]
    return names == ["weight"] and type(module).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward)


def nonzero_rows(gradient: Tensor) -> Tensor:
    """Return for each row whether it has a gradient. A norm is the fastest way that copies nothing."""
    norms: Tensor = torch.linalg.vector_norm(gradient, dim=1)
    return norms != 0


class Table:
    """The weight of one or more embedding modules, and the rows that this rank has looked up in it."""

    def __init__(self, weight: Tensor, modules: list[nn.Module]) -> None:
        self.weight = weight
        self._is_touched = weight.new_zeros(len(weight), dtype=torch.uint8)
        self._lookups = 0  # repeats included. The host knows it without reading the device
        self._before_backward: tuple[Tensor, int] | None = None

        def note(module: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
            # A copy of the model keeps this hook. A checkpointed block first runs without gradients.
            trains = module.weight is weight and (module.training or torch.is_grad_enabled())
            if trains and not torch._C._are_functorch_transforms_active():  # which forbid side effects
                rows = args[0] if args else kwargs["input"]
                rows = rows.values() if rows.is_nested else rows
                self._is_touched.index_fill_(0, rows.flatten().long(), 1)
                self._lookups += rows.numel()

        self._hooks = [module.register_forward_hook(note, with_kwargs=True) for module in modules]

    def lookups(self) -> tuple[Tensor, int]:
        """Return a byte for each row that says whether the step looked it up, and the number of lookups.

        The first call in a backward pass fixes the answer, since the ranks agree on the rows from then on.
        """
        self._before_backward = self._before_backward or (self._is_touched.clone(), self._lookups)
        return self._before_backward

    def end_backward(self, had_step: bool) -> None:
        """Forget the lookups, unless no step followed: another backward pass may then need them."""
        self._before_backward = None
        if had_step:
            self._is_touched.zero_()
            self._lookups = 0

    def gradient(self) -> Tensor | None:
        gradient = self.weight.grad
        return gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient

    def rows_to_send(self, is_touched: Tensor, lookups: int) -> Tensor | None:
        """Return the rows that cover the lookups of all ranks, or None if that is most of the table.

        The host cannot count an accelerator's touched rows without waiting for it. There the result has one
        row for each lookup: the touched ones, and then others.
        """
        if is_touched.is_cpu:
            rows = is_touched.nonzero().squeeze(1)
            return rows if len(rows) <= _MAX_ROW_SHARE * len(is_touched) else None
        if lookups > _MAX_ROW_SHARE * len(is_touched):
            return None
        return is_touched.sort(descending=True, stable=True).indices[:lookups]

    def survey(self, group: Any) -> float | None:
        """Return the share of the table that this step needs to send, with the help of all ranks.

        Return None if on some rank the gradient reaches other rows, as a penalty on the weights makes it do.
        This waits for the device.
        """
        is_touched, lookups = self.lookups()
        gradient = self.gradient()
        strays = 0 if gradient is None else int((nonzero_rows(gradient) & (is_touched == 0)).sum())
        totals = torch.tensor([lookups, strays], device=self.weight.device)
        dist.all_reduce(totals, group=group)
        dist.all_reduce(is_touched, dist.ReduceOp.MAX, group)
        lookups, strays = totals.tolist()
        rows = self.rows_to_send(is_touched, lookups)
        return None if strays else 1.0 if rows is None else len(rows) / len(is_touched)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def find_tables(model: nn.Module, weights: Collection[Tensor], min_bytes: float) -> list[Table]:
    """Return the tables among these weights, without small ones and those that another layer shares."""
    owners: dict[Tensor, list[nn.Module]] = {}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            owners.setdefault(weight, []).append(module)
    embeddings = set(filter(_is_plain_embedding, hookable(model)))
    return [
        Table(weight, owners[weight])
        for weight in weights
        if weight in owners and embeddings.issuperset(owners[weight]) and weight.nbytes > min_bytes
    ]


class RowAgreement:
    """Tells every rank, once in each step, which rows of the tables to send."""

    def __init__(self, tables: list[Table], group: Any) -> None:
        self._tables, self._group = tables, group
        self._sizes = [len(table.weight) for table in tables]
        # The hosts of accelerators add up their lookups among themselves, so that none waits for its device.
        self._host_group: Any = None if tables[0].weight.is_cpu else dist.new_group(backend="gloo")
        self._works: list[Any] = []
        self._is_touched = self._lookups = torch.empty(0)

    def start(self) -> None:
        """Begin to combine the ranks' lookups. Call this once the step has made them all."""
        masks, lookups = zip(*(table.lookups() for table in self._tables))
        self._is_touched, self._lookups = torch.cat(masks), torch.tensor(lookups, device="cpu")
        self._works = [dist.all_reduce(self._is_touched, dist.ReduceOp.MAX, self._group, async_op=True)]
        if self._host_group is not None:
            self._works.append(dist.all_reduce(self._lookups, group=self._host_group, async_op=True))

    def is_reached(self) -> bool:
        """Return whether `rows` would return without waiting for another rank's host."""
        return bool(self._works[-1].is_completed())

    def rows(self, table: Table) -> Tensor | None:
        """Return the rows to send in this step, or None for the whole table."""
        for work in self._works:
            work.wait()
        index = self._tables.index(table)
        return table.rows_to_send(self._is_touched.split(self._sizes)[index], int(self._lookups[index]))
