"""An optimizer whose step only begins an update. Each layer is updated just before its next call."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, Callable, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .bucket import Bucket, RowBucket
from .forward_order import hookable
from .planner import Plan, Planner
from .sender import Sender, open_lane

Model = TypeVar("Model", bound=nn.Module)


class ScheduledOptimizer(Optimizer):
    """Wraps an optimizer, all-reduces the gradients, and defers each layer's update until its next use.

    It shares its parameter groups and its state with the wrapped optimizer.
    """

    _step_supports_amp_scaling = True  # a GradScaler then sets `grad_scale` and `found_inf` for a step

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        by_need: bool,
        rows: bool,
        slice_megabytes: float | None,
        clip_norm: float | None,
        clip_value: float | None,
        scaler: Any,
        group: Any = None,
    ) -> None:
        self._inner, self._model, self._group = optimizer, model, group
        self._clip_norm, self._clip_value = clip_norm, clip_value
        self._scaler: Any = scaler if scaler is not None and scaler.is_enabled() else None
        self._group_of = {
            weight: index
            for index, options in enumerate(optimizer.param_groups)
            for weight in options["params"]
            if weight.requires_grad
        }
        self._weights = list(self._group_of)
        self._left_out = [
            (name, weight) for name, weight in model.named_parameters() if weight not in self._group_of
        ]
        self._lane = open_lane(group)
        self._planner = Planner(
            model,
            self._weights,
            by_need=by_need,
            rows=rows,
            slice_megabytes=slice_megabytes,
            group=group,
            lane=self._lane,
        )
        self.details = self._planner.details
        self.details["overlaps_forward"] = clip_norm is None
        self._sender: Sender | None = None
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[Tensor, Bucket] = {}
        self._gates: list[Any] = []
        self._gradient_hooks: list[Any] = []
        self._arrived: set[int] = set()
        self._accumulates = False
        # The settings of the step that is not yet applied.
        self._options: list[dict[str, Any]] = []
        self._unscale: Tensor | None = None
        self._overflow: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_inner"), name)

    @property
    def is_planned(self) -> bool:
        """Whether backward has been timed and the order of the slices is final."""
        return self._planner.is_final

    @property
    def row_bytes(self) -> int:
        """The bytes of all messages so far whose size depends on the rows that were looked up."""
        return sum(bucket.reduced_bytes for bucket in self._buckets if isinstance(bucket, RowBucket))

    def _drop_plan(self) -> None:
        """Finish the last step, and release the gates and the buffers."""
        self.flush()
        for gate in self._gates:
            gate.remove()
        self._sender, self._buckets, self._bucket_of, self._gates = None, [], {}, []

    def _adopt(self, plan: Plan) -> Sender:
        self._buckets = plan.buckets
        self._bucket_of = {weight: bucket for bucket in self._buckets for weight in bucket.weights}
        if not self._gradient_hooks:  # only once, as a weight that is frozen meanwhile takes no new hook
            self._gradient_hooks = [
                weight.register_post_accumulate_grad_hook(self._on_gradient) for weight in self._weights
            ]
        if plan.defers_updates:
            self._add_gates(self._bucket_of)
        return Sender(plan, self._group, self._lane, has_pause=self._scaler is not None)

    def _add_gates(self, bucket_of: dict[Tensor, Bucket]) -> None:
        """Make each module apply the deferred updates of the weights that it reads."""
        needs: dict[nn.Module, list[Tensor]] = {
            module: [weight for weight in module.parameters(recurse=False) if weight in bucket_of]
            for module in hookable(self._model)
        }
        for number, weight in enumerate(self._weights):
            for module in self._planner.forward_order.readers.get(number, [self._model]):
                needs[module].append(weight)
        for module, weights in needs.items():
            if weights:
                gate = self._gate(list(dict.fromkeys(bucket_of[weight] for weight in weights)))
                self._gates.append(module.register_forward_pre_hook(gate, prepend=True))
        gate_all = self._gate(self._buckets)
        self._gates += [
            # Evaluation can take paths that training did not show.
            self._model.register_forward_pre_hook(
                lambda model, _: None if model.training and torch.is_grad_enabled() else gate_all(),
                prepend=True,
            ),
            self._model.register_forward_hook(gate_all),
            self._model.register_state_dict_pre_hook(gate_all),
            self._model._register_load_state_dict_pre_hook(gate_all),
        ]

    def _gate(self, buckets: list[Bucket]) -> Callable[..., None]:
        """Return a hook that applies the deferred updates of these buckets."""

        def gate(*_: Any) -> None:
            for bucket in buckets:
                if bucket.is_due:
                    self._update([bucket])

        return gate

    def _on_gradient(self, weight: Tensor) -> None:
        bucket = self._bucket_of[weight]
        if bucket.is_due:
            raise RuntimeError(
                "a weight was used outside the model before its last update; call optimizer.flush() first"
            )
        if self._accumulates or self._sender is None:
            return
        if id(weight) in self._arrived:
            raise RuntimeError(
                "a weight got a second gradient before optimizer.step(); "
                "run all but the last backward pass under optimizer.no_sync()"
            )
        self._arrived.add(id(weight))
        self._planner.note_gradient(weight)
        self._sender.take_gradient(bucket)

    def step(self, closure: Any = None) -> Any:
        """Start the remaining all-reduces, and defer the update.

        With `clip_norm`, or where the link is not the limit, update all weights at once.
        """
        if closure is not None:
            raise ValueError("priority takes no closure, as it updates each layer on its own")
        self.flush()
        scale, overflow = self.__dict__.get("grad_scale"), self.__dict__.get("found_inf")
        if (overflow is None) != (self._scaler is None):
            raise RuntimeError("give priority() the GradScaler that steps this optimizer, as scaler=")
        if scale is None and (self._scaler or any(bucket.was_altered() for bucket in self._buckets)):
            raise RuntimeError(
                "gradients were changed after backward, when they had been sent already; "
                "to clip them, give priority() clip_norm= or clip_value="
            )
        for name, weight in self._left_out:
            if weight.grad is not None:
                raise RuntimeError(
                    f"{name} has a gradient that is not exchanged: it was frozen, or not this optimizer's, "
                    "when priority() was called. Call optimizer.close(), and wrap all that now trains"
                )
        self._sender = self._sender or self._adopt(self._planner.first_plan())
        self._sender.finish(overflow)
        self._arrived.clear()
        if overflow is not None and scale is not None:
            self._overflow, self._unscale = overflow.clamp(max=1), scale.reciprocal()
            for found_inf in self._scaler._found_inf_per_device(self).values():
                found_inf.copy_(self._overflow)  # every rank's scale must back off alike
        # A scheduler may change the learning rate before this step's updates are made.
        self._options = [
            {name: value.clone() if isinstance(value, Tensor) else value for name, value in options.items()}
            for options in self._inner.param_groups
        ]
        for bucket in self._buckets:
            bucket.is_due = True
        if self._clip_norm is not None or not self._sender.plan.defers_updates:
            self.flush()
        self._planner.end_backward(had_step=True)
        if self._planner.can_make_final_plan:
            self._drop_plan()
            self._sender = self._adopt(self._planner.final_plan())

    def _update(self, buckets: list[Bucket]) -> None:
        inner: Any = self._inner
        pairs = [pair for bucket in buckets for pair in bucket.receive()]
        handles_overflow = getattr(inner, "_step_supports_amp_scaling", False)
        if not pairs or (self._overflow is not None and not handles_overflow and self._overflow.item()):
            return
        groups, weights = inner.param_groups, [weight for weight, _ in pairs]
        saved_gradients = [weight.grad for weight in weights]
        with torch.inference_mode(False), torch.no_grad():
            for weight, mean in pairs:
                weight.grad = mean
            if self._unscale is not None:
                for bucket in buckets:
                    bucket.buffer.mul_(self._unscale)
            if passes_overflow := handles_overflow and self._overflow is not None:
                inner.grad_scale, inner.found_inf = None, self._overflow
            if self._clip_norm is not None:
                nn.utils.clip_grad_norm_(weights, self._clip_norm)
            if self._clip_value is not None:
                nn.utils.clip_grad_value_(weights, self._clip_value)
            inner.param_groups = [
                {**options, "params": group_weights}
                for index, options in enumerate(self._options)
                if (group_weights := [weight for weight in weights if self._group_of[weight] == index])
            ]
            try:
                inner.step()
            finally:
                inner.param_groups = groups
                if passes_overflow:
                    del inner.grad_scale, inner.found_inf
                for weight, gradient in zip(weights, saved_gradients):
                    weight.grad = gradient

    def flush(self) -> None:
        """Finish the last step. One rank may call this without the others."""
        if due := [bucket for bucket in self._buckets if bucket.is_due]:
            self._update(due)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._sender and self._arrived:  # a backward pass with no step: the other ranks expect the rest
            self._sender.finish()
            self._planner.end_backward(had_step=False)
            self._arrived.clear()
            for bucket in self._buckets:
                if not bucket.is_due:
                    bucket.receive()
        self._inner.zero_grad(set_to_none)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Return a context in which backward only accumulates gradients, and sends nothing."""
        before, self._accumulates = self._accumulates, True
        try:
            yield
        finally:
            self._accumulates = before

    def close(self) -> None:
        """Finish the last step, and leave the model and the wrapped optimizer as they were."""
        self._drop_plan()
        self._planner.close()
        for hook in self._gradient_hooks:
            hook.remove()

    def state_dict(self) -> Any:
        self.flush()
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self.flush()
        self._inner.load_state_dict(state_dict)

    def add_param_group(self, param_group: Any) -> None:
        raise RuntimeError("add every group of weights before calling priority()")


def priority(
    model: Model,
    optimizer: Optimizer,
    *,
    clip_norm: float | None = None,
    clip_value: float | None = None,
    scaler: Any = None,
    slice_megabytes: float | None = None,
    group: Any = None,
    rows: bool = True,
) -> tuple[Model, ScheduledOptimizer]:
    """Train data-parallel with priority scheduling, in place of DistributedDataParallel.

    Every rank calls this, after `init_process_group` and with the model on its device. All then have
    the first rank's weights and buffers. With `rows=False`, embedding tables are always sent whole.
    """
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group() before priority()")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("priority() takes the place of DistributedDataParallel; give it the model itself")
    first_rank = 0 if group is None else dist.get_global_rank(group, 0)
    with torch.no_grad():
        optimized = (weight for options in optimizer.param_groups for weight in options["params"])
        for tensor in dict.fromkeys(itertools.chain(model.parameters(), model.buffers(), optimized)):
            contiguous = tensor.contiguous()
            dist.broadcast(contiguous, first_rank, group)
            tensor.copy_(contiguous)
    scheduled = ScheduledOptimizer(
        model,
        optimizer,
        by_need=True,
        rows=rows,
        slice_megabytes=slice_megabytes,
        clip_norm=clip_norm,
        clip_value=clip_value,
        scaler=scaler,
        group=group,
    )
    return model, scheduled
