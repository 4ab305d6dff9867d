"""The trainer does all that a workload leaves out: device placement, casts, gradient exchange and updates."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any, Callable, cast

import torch
from torch import Tensor, nn

from ... import strategies
from ...protocol import BadInputError, Gradients, Spec, UnsupportedError
from ...trial.loop import Peers
from ...workload import Part, Workload
from . import compat, devices, inference, initialisation
from .building import attributes, find_parts
from .part_trainer import PartTrainer
from .recomputation import recompute_blocks, recompute_part
from .step_tally import StepTally
from .streams import Clock

Step = Callable[[Any, Any], int]


def _place(module: nn.Module, device: torch.device, channels_last: bool) -> None:
    if initialisation.is_on_meta(module) and device.type != "meta":  # it gets memory once it is sharded
        initialisation.place_all_but_meta(module, device)
    else:
        module.to(device)
    if channels_last:
        for layer in module.modules():
            if isinstance(layer, (nn.Conv2d, nn.ConvTranspose2d)):
                layer.to(memory_format=torch.channels_last)


def _cast_frozen_layers(module: nn.Module, half_type: torch.dtype) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear) and not any(weight.requires_grad for weight in layer.parameters()):
            layer.to(half_type)


def bypass_cudnn(layer: nn.Module) -> None:
    """Run a recurrent layer without cuDNN.

    Autocast runs cuDNN's recurrent layers in fp16 even when asked for bf16. PyTorch's own cells use bf16.
    """
    enabled = torch.backends.cudnn.enabled
    layer.register_forward_pre_hook(lambda *_: setattr(torch.backends.cudnn, "enabled", False))
    layer.register_forward_hook(lambda *_: setattr(torch.backends.cudnn, "enabled", enabled))


class TorchTrainer(Clock):
    """Moves a workload to its device and trains each of its parts with a `PartTrainer`."""

    def __init__(self, workload: Workload, spec: Spec) -> None:
        super().__init__(workload.device)
        parts = find_parts(workload)
        self.is_inference = inference.is_inference(workload, spec)
        if workload.trains and not parts:
            raise BadInputError(
                "the workload has no Part to train; set one as an attribute in build(), "
                "or set trains = False for inference"
            )
        modules = [part.module for part in parts]
        modules += [value for _, value in attributes(workload) if isinstance(value, nn.Module)]
        for module in modules:
            _place(module, self.device, workload.channels_last)
        for name, value in list(vars(workload).items()):
            if isinstance(value, Tensor):
                setattr(workload, name, value.to(self.device))
        strategy, self._layout = strategies.choose(spec), spec.layout
        self._half_type = devices.HALF_TYPES.get(spec.precision)
        casts = workload.casts_frozen_layers and spec.tuning != "plain" and not (strategy and strategy.shards)
        for module in modules:
            if self.is_inference:
                inference.fill_if_on_meta(module.eval().requires_grad_(False), self.device, spec.seed)
            if spec.forward_only and spec.tuning != "plain" and self._half_type:
                inference.cast_weights_once(module, self._half_type)
            if casts and self._half_type:
                _cast_frozen_layers(module, self._half_type)
            if spec.recompute_every:
                recompute_blocks(module, spec.recompute_every)
        recomputes = [recompute_part(part, spec.recompute) for part in parts if spec.recompute]
        if spec.recompute in ("selective", "full") and not any(recomputes):
            raise UnsupportedError(
                "--recompute found no repeated layers; name them with Part(..., blocks=...)"
            )
        self._workload = workload
        size = (
            spec.batch if spec.pp > 1 else min(spec.micro_batch or spec.batch, spec.batch)
        )  # a pipeline cuts its own
        self.micro_batches = [(start, min(start + size, spec.batch)) for start in range(0, spec.batch, size)]
        self._share: float | None = None  # of the batch, in the micro-batch under way
        self._is_last_micro_batch = True
        self.learners = {
            part: PartTrainer(name, part, workload, spec, strategy, is_only_part=len(parts) == 1)
            for part, name in parts.items()
            if not self.is_inference
        }
        self._parts = list(parts)
        self.modules = modules = [*(part.module for part in parts), *modules[len(parts) :]]
        if any(map(initialisation.is_on_meta, modules)) and self.device.type != "meta":
            raise BadInputError("a module on the meta device gets its weights only as a Part; make it one")
        # Without gradients a part calls its module, and not the wrapper that compiling would replace.
        whole = [part.module for part in parts if self.is_inference and not part.blocks]
        self._other_modules = [
            module
            for module in (*whole, *modules[len(parts) :])
            if type(module).forward is not nn.Module.forward
        ]
        self._compiles, self._graphs = False, 0
        self._set_autocast = compat.autocast_switch(self.device.type)
        optimizers = {
            each.name: each.optimizer_name for each in self.learners.values() if each.has_host_state
        }
        self.applied: dict[str, Any] = {
            "channels_last": workload.channels_last
            and all(
                part_trainer.strategy.details.get("channels_last", True)
                for part_trainer in self.learners.values()
            ),
            "fused_optimizer": any(
                part_trainer.optimizer.defaults.get("fused") for part_trainer in self.learners.values()
            ),
            "loss_scaling": spec.precision == "fp16" and not self.is_inference,
            **({"optimizers": optimizers} if optimizers else {}),
            **({"micro_batch": size} if size < spec.batch else {}),
            **({"recompute_every": spec.recompute_every} if spec.recompute_every else {}),
            **({"recompute": spec.recompute} if spec.recompute else {}),
            **{
                name: value
                for part_trainer in self.learners.values()
                for name, value in part_trainer.strategy.details.items()
                if spec.pp > 1 and name in ("schedule", "micro_batches")
            },
        }
        self.tally = StepTally()
        step: Step = (lambda batch, _: workload._forward_step(batch)) if spec.forward_only else workload.step
        self.step = self.accumulating(self._waiting(step) if self.is_inference else step)
        self.recurrent_layers = [
            layer for module in modules for layer in module.modules() if isinstance(layer, nn.RNNBase)
        ]
        if self.device.type == "cuda" and spec.precision == "bf16":
            for layer in self.recurrent_layers:
                bypass_cudnn(layer)
                self.applied["cudnn_recurrent"] = False
        if self.is_inference and self._half_type:
            compat.forbid_fused_transformer(self.device.type)
        has_lstm = any(isinstance(layer, nn.LSTM) for layer in self.recurrent_layers)
        if self.device.type == "cpu" and self._half_type and has_lstm:
            # oneDNN trains no LSTM in fp16, and one in bf16 only where the processor has that type.
            works = spec.precision == "bf16" and compat.cpu_has_native("bf16")
            torch.backends.mkldnn.enabled = self.applied["onednn"] = works  # type: ignore[assignment]

    @property
    def has_layout(self) -> bool:
        return self._layout is not None

    def stepping(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context of the steps: autocast in half precision, and no gradients in inference."""
        return self._without_gradients() if self.is_inference else self._autocast()

    @contextlib.contextmanager
    def _without_gradients(self) -> Iterator[None]:
        with torch.no_grad(), self._autocast():
            yield

    def _waiting(self, step: Step) -> Step:
        """Return a step that ends when the device has its result, so that the step's time is a latency."""
        if self.device.type == "cpu":
            return step
        module = devices.module(self.device)
        # The input's copies are on another stream, and may go on.
        wait = (
            module.current_stream(self.device) if devices.has_streams(self.device) else module
        ).synchronize

        def waiting_step(batch: Any, trainer: Any) -> int:
            items = step(batch, trainer)
            wait()
            return items

        return waiting_step

    def is_in_own_optimizer(self) -> bool:
        """Return whether an optimizer that the workload made is in the middle of its step."""
        return any(part_trainer.is_in_own_optimizer for part_trainer in self.learners.values())

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self._half_type is None:
            return contextlib.nullcontext()
        # The cache of cast weights would go stale at each update, as this spans many steps.
        return torch.autocast(self.device.type, self._half_type, cache_enabled=False)

    def update(self, part: Part, loss: Tensor) -> None:
        """Update a part from its loss. Before the last micro-batch, only accumulate the gradients."""
        part_trainer = self.learners.get(part)
        if part_trainer is None:
            if self.is_inference:
                raise BadInputError("the workload has trains = False, but calls trainer.update(); remove one")
            raise BadInputError("trainer.update() takes a Part that build() set as an attribute, and a loss")
        self.tally.has_updated = True
        learn = part_trainer.update if self._is_last_micro_batch else part_trainer.accumulate
        if self._share is not None:
            loss = loss.float() * self._share
        if self._half_type is None:
            learn(loss)
        else:
            self._set_autocast(False)
            learn(loss)
            self._set_autocast(True)

    def accumulating(self, step: Step) -> Step:
        """Return a step over a whole batch, which calls this one on each micro-batch and updates once."""
        count, workload = len(self.micro_batches), self._workload

        def step_in_micro_batches(batch: Any, trainer: Any) -> int:
            items = 0
            for number, (start, stop) in enumerate(self.micro_batches, 1):
                self._share, self._is_last_micro_batch = (stop - start) / workload.batch, number == count
                with contextlib.ExitStack() as contexts:
                    for part_trainer in self.learners.values():
                        contexts.enter_context(part_trainer.micro_batch(number, count))
                    items += step(workload.split(batch, start, stop), trainer)
            return items

        return self.tally.counting(self._sharing_items(step if count == 1 else step_in_micro_batches))

    def _sharing_items(self, step: Step) -> Step:
        """Return a step that counts only this rank's share of the items that its replica worked on."""
        layout, rank = self._layout, self._workload._rank
        if not layout or layout.ranks_per_replica == 1:
            return step

        def shared_step(batch: Any, trainer: Any) -> int:
            items: Any = step(batch, trainer)
            if not isinstance(items, numbers.Integral) or isinstance(items, bool) or items < 0:
                return cast(int, items)  # the caller reports it
            if 0 < (items := int(items)) < layout.ranks_per_replica:
                raise BadInputError(
                    f"a step needs an item for each of the {layout.tp} ranks of --tp; raise --batch"
                )
            return layout.share_of(items, rank)

        return shared_step

    @contextlib.contextmanager
    def watching_gradients(self) -> Iterator[None]:
        """Return a context in which each update notes which weights got a gradient."""
        watches = [part_trainer.gradient_watch for part_trainer in self.learners.values()]
        for watch in watches:
            watch.is_on = True
        yield
        for watch in watches:
            watch.is_on = False

    def gradients(self, peers: Peers) -> list[Gradients | None]:
        """Return what the watched updates showed of each part. Every process must call this."""
        return [part_trainer.gradient_watch.evidence(peers) for part_trainer in self.learners.values()]

    def synchronize(self) -> None:
        for part_trainer in self.learners.values():
            part_trainer.strategy.flush()
        super().synchronize()

    def stop_exchanging(self) -> bool:
        """Continue training without exchanging gradients. Return whether every strategy allows that."""
        self.synchronize()
        return all([part_trainer.stop_exchanging() for part_trainer in self.learners.values()])  # noqa: C419

    def settled(self) -> bool:
        """Return whether every part has settled and nothing has been compiled since the last call."""
        before, self._graphs = self._graphs, compat.compiled_graphs() if self._compiles else 0
        return before == self._graphs and all(
            part_trainer.settled() for part_trainer in self.learners.values()
        )

    def read_losses(self) -> None:
        """Move each part's recorded losses to the host."""
        for part_trainer in self.learners.values():
            part_trainer.read_losses()

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Return the context that must enclose all calls of compiled code."""
        self._compiles = True
        with compat.compiling_around(self.recurrent_layers):
            yield

    @contextlib.contextmanager
    def compiled(self, **options: Any) -> Iterator[None]:
        """Compile the workload's modules with torch.compile for the length of the context.

        Afterwards the modules are as they were, so that the FLOPs of a step can be counted again.
        """
        wrapped = {part: part.wrapped for part in self.learners if not part.blocks}
        blocks = [block for part in self._parts for block in part.blocks_in(part.module)]
        forwards = {module: vars(module).get("forward") for module in (*self._other_modules, *blocks)}
        for part in wrapped:
            part.wrapped = cast(nn.Module, torch.compile(part.wrapped, **options))
        for module in forwards:
            module.forward = torch.compile(module.forward, **options)
        try:
            with self.compiling():
                yield
        finally:
            for module, forward in forwards.items():
                del module.forward
                if forward:  # it is recomputed
                    module.forward = forward
            for part, module in wrapped.items():
                part.wrapped = module

    def count_updates(self) -> list[int]:
        return [part_trainer.count_updates() for part_trainer in self.learners.values()]

    def count_varying_bytes(self) -> int:
        return sum(part_trainer.strategy.varying_bytes() for part_trainer in self.learners.values())

    def open_window(self) -> None:
        """Start the timed window for each part, and reset the peak memory."""
        for part_trainer in self.learners.values():
            part_trainer.open_window()
        self.tally.open_window()
        devices.forget_peak_memory(self.device)  # the peaks of autotuning and of the uncompiled step
