"""The records that the driver and the worker exchange. Both import this, and it needs no library.

The driver writes one JSON request a line to an agent's standard input. The agent answers with one
JSON message a line, each behind `MARK`, so that a login banner is not taken for a message.

A run keeps its copy of the worker, and a later driver may resume it. So a field may be added here, with a
default that means what happened before, but none may be renamed or removed.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

from .llm.architecture import Architecture
from .llm.layout import Layout
from .telemetry.records import Telemetry

MARK = "@trainmark "
SIZES = ("full", "small", "tiny")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")  # that every workload with a model takes
FP8 = "fp8"  # only the large language models and `matmul` take it
TUNINGS = ("tuned", "plain", "compiled", "max")
COMPILING_TUNINGS = ("compiled", "max")
# What `max` tries, in this order.
COMPILED_STEP, COMPILED_OPTIMIZER, CUDA_GRAPH = "compiled step", "compiled optimizer", "CUDA graph"
ACCELERATORS = ("cuda", "xpu", "mps")
STAGES = ("reading", "decoding", "transforming", "copying")
# In the order in which a difference would first show.
PARITY_STAGES = ("input", "forward", "statistics", "gradients", "updates", "losses", "evaluation")
KILOBYTE, MEGABYTE = 2**10, 2**20
MAX_SWEEP_SECONDS = 4.0
WEIGHTS_FILE = "weights.npz"
# Inside a trial's private network: each rank's interface, and the first rank's address.
SHAPED_INTERFACE, SHAPED_ADDRESS = "shaped0", "10.0.0.1"


def is_file_name(name: str) -> bool:
    """Return whether the name of a workload or a strategy is the path of a user's file."""
    return name.lower().endswith(".py")


def as_json(details: dict[str, Any]) -> dict[str, Any]:
    """Return the details that a user's class recorded, as values that every JSON reader accepts."""
    return dict(json.loads(json.dumps(details, default=str), parse_constant=lambda name: None))


class UnsupportedError(Exception):
    """This stack or device cannot run the case. The message says why."""


class BadInputError(Exception):
    """A user's data or workload file is wrong. The message gives the cause and the fix."""


@dataclass(frozen=True)
class Source:
    """A data set that has been prepared for reading."""

    kind: str  # what a workload asks for: "images", "text" or "pairs"
    format: str
    path: str
    prepared: str  # the folder that holds its index or tokens
    digest: str
    items: int
    classes: int = 0  # for a text, its distinct words
    channels: int = 0
    side_pixels: int | None = None  # the shorter side, if all images are of one size

    def serves(self, reads: str | None) -> bool:
        """Return whether a workload that reads this kind of data can use this data set.

        The first language of a parallel corpus can also be read as a text.
        """
        return reads == self.kind or (reads, self.kind) == ("text", "pairs")


@dataclass(frozen=True)
class Command:
    """An external command, as one host is to run it."""

    words: list[str]
    folder: str
    starts_ranks: bool
    devices: list[tuple[str, str | None]]  # the host's, each with its id and its PCI address
    is_script: bool = False  # the words are a Python file and its arguments, and its steps are hooked
    items_per_step: int = 1  # of a script, on each rank
    as_torchrun: bool = True  # a script gets torchrun's variables only if --ranks was given


class Mode(Enum):
    """How a trial is timed. `Spec.mode` derives it from the fields that are stored."""

    WINDOW = "window"  # one timed window after a warm-up
    SOAK = "soak"  # one long window, timed in intervals
    ACCURACY = "accuracy"  # training by epochs, with tests on held-out images
    FIXED_ITERATIONS = "fixed iterations"  # a stated warm-up and several windows of a stated length


@dataclass(frozen=True)
class Spec:
    """All the settings of one trial."""

    workload: str  # for a classifier, torchvision's name
    definition: str  # "module:Class" of a built-in workload, or the path of a user's file
    size: str
    batch: int
    precision: str
    device: str
    ranks: int = 1
    copies: int = 1
    strategy: str = "ddp"  # a built-in name, or the path of a user's file
    strategy_digest: str | None = None
    strategy_megabytes: float | None = None
    link_bits_per_second: float | None = None
    seed: int = 0
    data: Source | None = None
    loader: str = "fast"
    cold: bool = False
    resident: bool = False  # a few batches of the input are kept on the device, and cycled
    definition_digest: str | None = None
    window_seconds: float = 1.0
    steps: int | None = None
    warmup_steps: int = 2
    warmup_seconds: float = 0.0
    timeout_seconds: float = 600.0
    tuning: str = "tuned"  # "plain" is the textbook loop
    iterations: int | None = None  # time so many windows of `steps`, after exactly `warmup_steps`
    shares_evidence: bool = False  # every rank's result is the list of all ranks' measurements
    framework: str = "torch"
    network: str | None = None  # the folder of the traced workload
    cudnn: bool = True
    resizes_with_pillow: bool = False  # as the other frameworks must, when it is compared with them
    epochs: float | None = None
    target_accuracy: float | None = None
    keeps: str | None = None  # the folder for the trained weights
    profile: str | None = None  # the file for a trace of some steps
    soaks: bool = False
    memory_sharers: int | None = None  # in a batch-size search on a CPU, the processes on this host
    command: Command | None = None  # in place of a workload
    micro_batch: int | None = None  # gradients are accumulated over pieces of the batch, of at most this size
    # Activation checkpointing: one block in this many keeps no activations, and runs again in backward.
    recompute_every: int | None = None
    tp: int = 1
    pp: int = 1
    ep: int = 1
    shard: int = 0  # ranks in one FSDP group. It is 0 for a case that has a strategy instead of a layout
    sequence: int = 0  # of a large language model
    recompute: str = ""  # one of RECOMPUTE_MODES, if it was chosen
    architecture: Architecture | None = None  # of a large language model, at this size and depth
    scratch: str | None = None  # the folder under --scratch that `checkpoint` makes and removes
    sweep: bool = False
    params: str = ""  # the values of --param, such as "depth=2,width=64"
    host_devices: int = 1  # that a probe of the links between devices may use
    forward_only: bool = False  # a built-in model runs in evaluation mode, and is not trained

    @property
    def sweep_seconds(self) -> float:
        """The time that a probe spends on all of its sizes, shapes or pairs, before its window."""
        return min(self.window_seconds, MAX_SWEEP_SECONDS)

    @property
    def layout(self) -> Layout | None:
        return Layout(self.ranks, self.tp, self.pp, self.ep, self.shard) if self.shard else None

    @property
    def mode(self) -> Mode:
        if self.iterations:
            return Mode.FIXED_ITERATIONS
        if self.epochs or self.target_accuracy:
            return Mode.ACCURACY
        return Mode.SOAK if self.soaks else Mode.WINDOW

    @property
    def tests_accuracy(self) -> bool:
        return self.mode is Mode.ACCURACY

    @property
    def processes(self) -> int:
        return self.ranks * self.copies

    @property
    def uses_horovod(self) -> bool:
        return self.strategy.startswith("horovod")

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Spec:
        record_types = {"data": Source, "command": Command, "architecture": Architecture}
        return cls(
            **{
                **stored,
                **{name: kind(**stored[name]) for name, kind in record_types.items() if stored.get(name)},
            }
        )


@dataclass(frozen=True)
class RankPlacement:
    """Where one process of a trial, a rank or a copy, runs."""

    process: int = 0
    host: str = ""
    device_index: int = 0  # among the devices that the stack sees
    cpus: list[int] = field(default_factory=list)
    threads: int = 1
    cores: int = 1  # for input, which OMP_NUM_THREADS does not limit
    is_near_device: bool = False

    def input_seed(self, seed: int) -> int:
        return seed + 10_000 * (self.process + 1)


@dataclass(frozen=True)
class Rendezvous:
    """The address at which the processes of a trial connect. The first process's agent holds the port."""

    address: str
    port: int


_ARGUMENT_TYPES: dict[str, Any] = {
    "spec": Spec,
    "data": Source,
    "source": Source,
    "command": Command,
    "architecture": Architecture,
    "seat": RankPlacement,
    "rendezvous": Rendezvous,
}


def without_later_fields(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a task's arguments without the record fields that a newer driver has added."""
    known = dict(arguments)
    for name, record_type in _ARGUMENT_TYPES.items():
        if isinstance(record := arguments.get(name), dict):
            known_fields = {
                record_field.name: record[record_field.name]
                for record_field in fields(record_type)
                if record_field.name in record
            }
            known[name] = without_later_fields(known_fields)
    return known


@dataclass(frozen=True)
class RankInfo:
    """The host and the device on which one process ran."""

    process: int
    host: str  # as the user named it
    device: str
    hostname: str  # as it names itself
    pci_address: str | None = None


@dataclass(frozen=True)
class WorldDigest:
    """The count and a digest of the ranks that took part in a collective.

    A full list in each rank's record would grow with the square of the number of ranks.
    """

    count: int
    digest: str

    @classmethod
    def of(cls, members: list[RankInfo]) -> WorldDigest:
        listed = json.dumps([[*vars(member).values()] for member in members])
        return cls(len(members), hashlib.sha256(listed.encode()).hexdigest()[:16])


@dataclass(frozen=True)
class SoakInterval:
    """The throughput during one interval of a soak test."""

    seconds: float  # from the window's start to its end
    rate: float


@dataclass(frozen=True)
class StepTimes:
    """The times of a window's single steps, in seconds. On an accelerator they come from its own clock."""

    p50: float
    p99: float
    max: float
    stalls: int  # steps that took several times as long as the median
    stall_seconds: float  # the time by which they exceeded the median
    # For consecutive groups of steps: the steps so far, and the group's mean time and longest time.
    timeline: list[tuple[int, float, float]] = field(default_factory=list)
    p90: float | None = None


@dataclass(frozen=True)
class Window:
    """The steps, items and times of one process's timed window and of its warm-up."""

    steps: int
    items: int
    seconds: float
    wait_seconds: float
    drift: float | None  # the second half's rate over the first half's, minus one
    warmup_steps: int
    warmup_seconds: float
    iteration_seconds: list[float] = field(default_factory=list)
    stretches: list[SoakInterval] = field(default_factory=list)
    lead_seconds: float | None = None  # how far the host's launches were ahead of the device: a median
    step_times: StepTimes | None = None
    slices: int = 0  # in which it took turns with other cases; 0 for a whole window
    untimed_steps: int = 0  # that trained between the slices and after them


@dataclass(frozen=True)
class Offer:
    """What a process that has warmed up tells the driver, which decides whether its case takes turns."""

    slices: int  # the most that its window can be cut into
    reason: str | None  # why that is too few
    device: str
    host_bytes: int
    host_room_bytes: int  # that it could have had
    device_bytes: int | None  # None on a CPU, or if the framework does not say


@dataclass(frozen=True)
class FlopCounts:
    """The FLOPs of some counted steps, by the precision and by the device of their operands."""

    by_precision: dict[str, int]
    by_device: dict[str, int]
    flags: dict[str, str]  # what the backends do with fp32 operands
    sent_bytes: float = 0.0  # the bytes that a step's collectives send
    items: int = 0
    recomputed_flops: int = 0  # by activation checkpointing. They are in none of the above
    operators: float = 0.0  # in a step, not counting views
    products: float = 0.0  # those of them that have FLOPs
    reads_device: bool = False  # the host waited for a result
    sent_by_parallelism: dict[str, float] = field(default_factory=dict)  # `sent_bytes` by kind, in a layout
    varying_bytes: float = 0.0  # that a step all-reduces in messages whose size depends on the batch


@dataclass(frozen=True)
class Technique:
    """One optimization that `--tuning max` tries.

    Each is tried on top of those that were applied before it.
    """

    name: str
    reason: str | None = None  # why it was not applied
    losses: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class Maximised:
    """What `--tuning max` tried and applied.

    The losses come from the same few untimed steps from the same state, run eagerly and with each technique.
    """

    eager_losses: list[float | None]
    tolerance: float
    techniques: list[Technique]

    @property
    def applied(self) -> list[str]:
        """The names of the techniques that were applied."""
        return [technique.name for technique in self.techniques if technique.reason is None]

    def agrees(self, losses: list[float | None]) -> bool:
        """Return whether each loss is finite and within the tolerance of the eager loss."""
        return len(losses) == len(self.eager_losses) and all(
            loss is not None and eager is not None and abs(loss - eager) <= self.tolerance
            for loss, eager in zip(losses, self.eager_losses)
        )


@dataclass(frozen=True)
class Gradients:
    """How many of a part's weights got a gradient, on any rank, in the untimed updates that were watched."""

    trainable: int
    reached: int  # by the backward pass
    trained: int  # those of them in tensors whose gradient was not all zero
    unreached: list[str]  # the names of the first few tensors
    declares_unused: bool

    @property
    def is_ample(self) -> bool:
        """Whether every weight got a gradient, and at least half of them one that was not zero."""
        return self.reached == self.trainable and 2 * self.trained >= self.trainable


@dataclass(frozen=True)
class StepCounts:
    """What shows whether the items that a workload's steps returned stand for work."""

    steps: int  # from the very first, except replays of a CUDA graph
    rises: int  # those that returned more items than the step before
    inspected: int  # the instrumented steps after the window
    idle: int  # those of them that returned items, with no arithmetic and no update


@dataclass(frozen=True)
class LocalModule:
    """A module that a user's file imported, and that belongs to no installed package."""

    name: str
    path: str  # relative to the folder of the user's file
    digest: str


@dataclass(frozen=True)
class Imports:
    """The code that a process imported."""

    packages: dict[str, str]  # with their versions. Only the first process lists them
    workload_modules: list[LocalModule]
    strategy_modules: list[LocalModule]


@dataclass(frozen=True)
class PartEvidence:
    """The updates, losses and weight checks that show whether one part of a model trained."""

    name: str
    parameters: int
    timed_updates: int
    skipped_updates: int
    non_finite_losses: int
    first_loss: float | None
    last_loss: float | None
    weights_changed: bool
    weights_finite: bool
    checksum: str
    loss_at_steps: float | None = None  # after `Spec.steps` steps from the first, warm-up included
    curve: list[tuple[int, float | None]] = field(default_factory=list)  # updates so far, and their mean loss
    gradients: Gradients | None = None
    # Those of the untimed steps between and after the slices. `skipped_updates` covers them too.
    updates_outside_slices: int = 0
    learning_rate: float | None = None  # where its schedule stood after the window: the highest of any group


@dataclass(frozen=True)
class InferenceEvidence:
    """The size of a model that is not trained, and what its modules returned in the inspected steps."""

    parameters: int
    outputs: int  # floating-point tensors
    non_finite_outputs: int


@dataclass(frozen=True)
class Checkpoint:
    """The result of one test on the held-out images during training."""

    steps: int
    epochs: float
    seconds: float  # of training alone, on the slowest rank
    accuracy: float
    loss: float | None  # the mean since the checkpoint before


@dataclass(frozen=True)
class Training:
    """The accuracy curve of a trial that trains by epochs."""

    seed: int
    training_images: int
    held_out_images: int
    curve: list[Checkpoint]


@dataclass(frozen=True)
class Distance:
    """The error of one array against PyTorch's result in fp64, relative to the size of that result."""

    precision: str
    stage: str
    layer: str
    error: float
    rounding: float  # PyTorch's own error at this precision


@dataclass(frozen=True)
class Distances:
    """The result of a parity check: the error of each array that was compared."""

    parameters: int
    first_loss: float | None
    arrays: list[Distance]


@dataclass(frozen=True)
class LinkSpeed:
    """The measured bandwidth and latency between the ranks."""

    bytes_per_second: float  # sent by each rank in an all-reduce with no other work
    latency_seconds: float  # of an all-reduce of one number


@dataclass(frozen=True)
class CommunicationStats:
    """How much one rank sent to the other ranks, and the speed of the link."""

    trains_one_model: bool
    gradient_bytes: int
    bytes_per_step: float  # sent by its collectives
    link: LinkSpeed
    counted_bytes: int | None  # on a shaped link, during the timed window
    details: dict[str, dict[str, Any]]  # by part


@dataclass(frozen=True)
class Pipeline:
    """What the image input pipeline did during the timed window."""

    format: str
    decoder: str
    resizer: str
    threads: int
    stage_seconds: dict[str, float]  # wall-clock: the sum over the threads, divided by their number
    bytes_read: int
    storage_bytes: int | None  # read from storage, not the page cache, if the file system counts them


@dataclass(frozen=True)
class Calibration:
    """The matmul rate that a process reached just after its window."""

    flops_per_second: float
    method: str  # the fastest of those that the stack has
    spread: float  # the fastest timing's rate over that of the third fastest block, minus one


@dataclass(frozen=True)
class SizeTimes:
    """A collective's time at each size of a sweep. The first process has it in `details["sweep"]`."""

    message_bytes: list[int]
    seconds: list[float]  # of one call, on the slowest rank
    stopped_by: str | None  # "memory" or "time", if it ended below the size that was asked for


@dataclass(frozen=True)
class ShapeRates:
    """What `matmul` found in its search. The first process has it in `details["search"]`."""

    shapes: list[tuple[int, int, int]]  # the rows, the inner dimension and the columns
    flops_per_second: list[float]  # the mean over the processes
    chosen: int


@dataclass(frozen=True)
class PairRates:
    """The bandwidth from each device of a host to each other one, in `details["pairs"]`."""

    devices: list[str]
    bytes_per_second: list[list[float | None]]  # by source and then by target
    without_peer_access: list[tuple[int, int]]


@dataclass(frozen=True)
class Measurement:
    """What one process measured in a trial. The driver computes the rate and the verdict from these."""

    member: RankInfo
    roster: WorldDigest
    device_model: str
    threads: int
    cpus: list[int]
    build_seconds: float
    window: Window
    arithmetic: list[FlopCounts]  # of a step before the window, and of one after
    parts: list[PartEvidence]
    emulated: bool
    applied: dict[str, Any]
    details: dict[str, Any]
    solo_step_seconds: float | None = None  # the step time without communication
    exchange: CommunicationStats | None = None
    pipeline: Pipeline | None = None
    images_read: int = 0
    images_skipped: int = 0
    unreadable: list[str] = field(default_factory=list)
    kernels: str | None = None  # "cuDNN", "bare CUDA", "CPU", ...
    compile_seconds: float | None = None  # with the first step
    training: Training | None = None
    window_times: tuple[float, float] | None = None  # its start and end by the host's clock
    matmul_flops_per_second: float | None = None
    peak_device_bytes: int | None = None
    peak_host_bytes: int | None = None
    compiled_graphs: tuple[int, int] | None = None  # before the window and after it
    costliest_operators: dict[str, float] = field(default_factory=dict)  # their shares of the profiled steps
    maximised: Maximised | None = None
    busy_cores: float | None = None  # this process's CPU seconds per second, during fixed iterations
    has_rdma: bool = False  # whether its host has RDMA devices
    step_counts: StepCounts | None = None
    imports: Imports | None = None
    calibration: Calibration | None = None  # how `matmul_flops_per_second` was found
    inference: InferenceEvidence | None = None


@dataclass(frozen=True)
class Execution:
    """One process of an external command that exited with 0."""

    member: RankInfo
    words: list[str]
    threads: int
    window_times: tuple[float, float]  # its start and end by the host's clock


@dataclass(frozen=True)
class Load:
    """The load from other programs on a host during a trial, and the host's telemetry."""

    other_cpu_share: float | None = None
    telemetry: Telemetry | None = None
    xids: dict[str, list[int]] | None = None  # by GPU, from its start to its end, or None if nobody listened


@dataclass(frozen=True)
class Fingerprints:
    """The digest of one seeded computation, for each device of a host by its id."""

    by_device: dict[str, str]


@dataclass(frozen=True)
class Bandwidth:
    """The result of the all-reduce check between hosts."""

    bytes_per_second: float


@dataclass(frozen=True)
class Description:
    """What a user's workload file declares about itself."""

    unit: str = "items"
    batch: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SIZES, 32))
    precision: str = "fp32"
    reads: str | None = None
    summary: str = ""
    splits: str = "inexactly"
    has_tensor_parallel_plan: bool = False
    trains: bool = True


@dataclass(frozen=True)
class Contents:
    """What a data set holds."""

    path: str
    format: str
    kind: str
    items: int  # that can be read
    classes: dict[str, int] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # such as "500x375 RGB", the most common first
    skipped: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)  # the first of those, each with its cause


@dataclass(frozen=True)
class Nothing:
    """The result of a task that can only succeed or fail."""
