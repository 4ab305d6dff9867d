"""The central interface: a workload declares parts and input, and a trainer does the rest."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Callable, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .data import text
from .data.image_loader import Images, open_images
from .data.parallel_text import Pairs
from .frameworks.pytorch.devices import takes_channels_last
from .frameworks.pytorch.input.gpu_loader import DeviceImages
from .frameworks.pytorch.input.stock_loader import StockImages
from .frameworks.pytorch.tensors import slice_batch
from .params import Params
from .protocol import RankPlacement, Spec, UnsupportedError

T = TypeVar("T")


@dataclass(frozen=True)
class SGD:
    """The settings of stochastic gradient descent for a `Part`."""

    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0


@dataclass(frozen=True)
class Adam:
    """The settings of the Adam optimizer for a `Part`."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0


@dataclass(frozen=True)
class AdamW(Adam):
    """The settings of Adam with decoupled weight decay for a `Part`."""

    weight_decay: float = 0.01


class Part:
    """A trainable module with its optimizer settings and gradient clipping.

    Call the part, not its module. Otherwise its gradients are not exchanged between ranks.

    `optimizer` is a recipe of this module, or a class or function that takes the trainable weights and
    returns a `torch.optim.Optimizer`. `schedule` takes that optimizer and returns a learning-rate scheduler.

    `blocks` are layers that repeat, such as a transformer's. Each is then compiled, sharded and recomputed on
    its own. Weights that were made on the meta device are filled from the seed, each rank's shard alone.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: SGD | Adam | Callable[[list[Tensor]], Optimizer],
        *,
        schedule: Callable[[Optimizer], Any] | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        has_unused_weights: bool = False,
        blocks: Iterable[nn.Module] = (),
    ) -> None:
        is_recipe_class = isinstance(optimizer, type) and issubclass(optimizer, (SGD, Adam))
        if is_recipe_class or not (isinstance(optimizer, (SGD, Adam)) or callable(optimizer)):
            raise TypeError(
                "a Part makes its optimizer once the weights are on their device, so it takes a function "
                "such as `lambda weights: torch.optim.RMSprop(weights, lr=0.01)`, or an optimizer recipe "
                "from trainmark.api such as SGD(lr=0.01), Adam() or AdamW()"
            )
        if not (schedule is None or callable(schedule)):
            raise TypeError(
                "a Part's schedule is a function such as `lambda optimizer: StepLR(optimizer, 1000)`"
            )
        self.module = module
        self.optimizer = optimizer
        self.schedule = schedule
        self.clip_norm = clip_norm
        self.clip_value = clip_value
        self.has_unused_weights = has_unused_weights
        self.wrapped = module  # a strategy puts its wrapper here
        self.blocks = list(blocks)

    @property
    def has_own_optimizer(self) -> bool:
        """Whether the workload makes the optimizer itself, and does not use a recipe."""
        return not isinstance(self.optimizer, (SGD, Adam))

    def blocks_in(self, module: nn.Module) -> list[nn.Module]:
        """Return the declared blocks that are in a module, such as one stage of a pipeline."""
        layers = set(module.modules())
        return [block for block in self.blocks if block in layers]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.wrapped if torch.is_grad_enabled() else self.module)(*args, **kwargs)


class Trainer(Protocol):
    """The object that `Workload.step` uses to update a part."""

    def update(self, part: Part, loss: Tensor) -> None:
        """Run backward, the gradient exchange, clipping and the optimizer step, for this part only."""


class Workload:
    """A model, its input and its training step.

    `build` sets attributes. Every `Part` among them is trained, and every part, module and tensor
    is moved to the device.
    """

    # For a user's own file. The built-in workloads have these in the catalogue.
    unit: ClassVar[str] = "items"
    default_batch: ClassVar[int | dict[str, int]] = 32
    default_precision: ClassVar[str] = "fp32"
    reads: ClassVar[str | None] = None  # "images", "text" or "pairs"
    splits_exactly: ClassVar[bool] = False  # micro-batches give the whole batch's gradient

    channels_last: bool = False  # set it if that layout is faster. --tuning plain turns it off
    casts_frozen_layers: ClassVar[bool] = False  # cast them once, not at every step as autocast does
    trains: ClassVar[bool] = True  # if not, its modules are in evaluation mode and get no gradients
    is_rollout: ClassVar[bool] = False  # a step is a whole RL update, so one is enough to time
    period: ClassVar[int] = 1  # steps over which the cost averages out; windows are whole periods

    def __init__(self, spec: Spec, seat: RankPlacement, device: torch.device) -> None:
        self._rank = seat.process
        if (layout := spec.layout) and layout.ranks_per_replica > 1:  # its ranks all read the same input
            seat = replace(seat, process=layout.replica_of(seat.process))
        self._spec = spec
        self._input_spec = replace(spec, ranks=layout.replicas) if layout else spec
        self._placement = seat
        self.name = spec.workload
        self.size = spec.size
        self.batch = spec.batch
        self.device = device
        self.cores = seat.cores
        self.seed = seat.input_seed(spec.seed)  # for input: it differs between ranks
        self.details: dict[str, Any] = {}  # recorded with the evidence
        self.opened_data = False
        self.given_params = Params(spec.params)
        self.channels_last = (
            self.channels_last and spec.tuning != "plain" and takes_channels_last(device, spec.precision)
        )

    def build(self) -> None:
        """Make the parts. Random numbers drawn here are the same on every rank."""

    def batches(self) -> Iterable[Any]:
        """Return the input batches. Random numbers drawn here and in `step` differ between ranks.

        A list of batches is put on the device once and cycled. Any other iterable is streamed: its batches
        are copied inside the timed window, and it is started again when it ends.
        """
        return [None]

    def prepare(self, batch: Any) -> Any:
        """Turn a batch that has reached the device into what `step` takes."""
        return batch

    def step(self, batch: Any, trainer: Trainer) -> int:
        """Train on one batch and return the number of items processed."""
        raise NotImplementedError("a workload must define step(self, batch, trainer)")

    def _forward_step(self, batch: Any) -> int:
        """Run the model on one batch for --forward-only, and return the number of items.

        This suits a built-in classifier. The other built-in models that take the option have their own.
        """
        return len(self.predict(batch))

    def split(self, batch: Any, start: int, stop: int) -> Any:
        """Return the samples from `start` up to `stop` as a micro-batch for `step`."""
        return slice_batch(batch, start, stop, self.batch)

    def tensor_parallel_plan(self, part: Part) -> dict[str, Any]:
        """Return a part's plan for `--tp`, as PyTorch's `parallelize_module` takes it."""
        return {}

    def predict(self, batch: Any) -> Any:
        """Return each class's score, for an accuracy test or `inspect`. Modules are in evaluation mode."""
        part = next((value for value in vars(self).values() if isinstance(value, Part)), None)
        if part is None:
            raise TypeError("the workload needs a method predict(self, batch)")
        return part.module(batch[0] if isinstance(batch, (tuple, list)) else batch)

    def pick(self, *, full: T, small: T, tiny: T) -> T:
        """Return the value for the size that is being run."""
        return {"full": full, "small": small, "tiny": tiny}[self.size]

    def param(self, name: str, default: T) -> T:
        """Return this case's value of `--param NAME=...` in the type of the default, or else the default."""
        value: T = self.given_params.read(name, default)
        return value

    def open_images(
        self, side: int, *, least_side: int = 1, most_side: int = 0, channels: int | None = None
    ) -> Images | None:
        """Return the images of `--data`, `side` pixels square, or None if there is no such data.

        If all images of the data set have one size, they keep it, unless it is below `least_side` or above
        both `side` and `most_side`.
        """
        source = self._spec.data
        if source is None or source.kind != "images":
            return None
        self.opened_data = True
        if source.side_pixels and source.side_pixels <= max(side, most_side):
            side = max(source.side_pixels, least_side)
        loader = {"fast": Images, "stock": StockImages, "gpu": DeviceImages}[self._spec.loader]
        if loader is DeviceImages and (self.device.type != "cuda" or torch.version.hip):
            raise UnsupportedError("--loader gpu needs an NVIDIA GPU")
        images = open_images(
            loader, self._input_spec, self._placement, side=side, channels=channels or source.channels
        )
        if isinstance(images, DeviceImages):
            images.device = self.device
        self.details.update(side_pixels=images.side, channels=images.channels, classes=images.classes)
        return images

    def open_text(self, most_words: int) -> tuple[Tensor, int] | None:
        """Return this rank's share of the text of `--data` as word ids, and the vocabulary size.

        Return None if there is no such data.
        """
        source = self._spec.data
        if source is None or not source.serves("text"):
            return None
        self.opened_data = True
        words = min(most_words, source.classes)
        ids = text.read(source, words, shard=(self._placement.process, self._input_spec.processes))
        return torch.from_numpy(ids), words

    def open_pairs(self, most_words: tuple[int, int]) -> Pairs | None:
        """Return this rank's share of the parallel corpus of `--data`, or None if there is no such data.

        `most_words` limits the vocabulary of each language.
        """
        source = self._spec.data
        if source is None or source.kind != "pairs":
            return None
        self.opened_data = True
        return Pairs(source, most_words, shard=(self._placement.process, self._input_spec.processes))
