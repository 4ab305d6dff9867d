"""Estimates the peak of a rank's tensors on a GPU, for any case whose memory can be known."""

from trainmark.plan import catalog
from trainmark.plan.cases import Case
from trainmark.plan.estimates import footprints
from trainmark.plan.llm.layouts import estimated_bytes
from trainmark.plan.options.frameworks import TORCH
from trainmark.plan.options.types import GENERATED
from trainmark.worker import collective_sizes, matmul_shapes
from trainmark.worker.protocol import FP8, KILOBYTE, MEGABYTE

_HALF = ("fp16", "bf16")
_CUBLAS_WORKSPACE_BYTES = 32 * 2**20  # on an H100. Older cards take less


def _probe_bytes(case: Case) -> int | None:
    batch, precision = case.axes.batch, case.axes.precision
    if collective := collective_sizes.RULES.get(case.definition.definition):
        return collective.buffer_bytes(batch * KILOBYTE, case.axes.ranks)
    # Three matrices. In fp8 they are drawn in fp32, and then two are converted.
    entry_bytes = 14 if precision == FP8 else 6 if precision in _HALF else 12
    shapes = matmul_shapes.candidates(batch) if case.axes.sweep else [(batch, batch, batch)]
    entries = sum(rows * inner + inner * columns + rows * columns for rows, inner, columns in shapes)
    return {
        "probes:Matmul": entry_bytes * entries // 3 + _CUBLAS_WORKSPACE_BYTES,
        "probes:MemoryBandwidth": 3 * batch * MEGABYTE,
        "probes:Transfer": batch * MEGABYTE,
        "checkpoint:Checkpoint": batch * MEGABYTE,
        "probes:Readback": batch * MEGABYTE,
        "probes:DeviceToDevice": batch * MEGABYTE,
    }.get(case.definition.definition)


def _row_name(case: Case) -> str | None:
    """Return the built-in name of a case's workload, which a suite may call something else."""
    names = (name for name, definition in catalog.built_in().items() if definition == case.definition)
    return case.definition.model or next(names, None)


def _unmeasured_setting(case: Case) -> str | None:
    axes, strategy = case.axes, case.strategy
    is_known_strategy = strategy.definition == "ddp" or (
        strategy.definition == "fsdp" and not strategy.megabytes
    )
    departures = {
        f"--size {axes.size}": axes.size != "full",
        f"--framework {axes.framework}": axes.framework != TORCH,
        "--forward-only": axes.forward_only,
        "--data": axes.data != GENERATED,
        f"--loader {axes.loader}": axes.loader != "fast",
        f"--strategy {strategy.name}": axes.ranks > 1 and not is_known_strategy,
        "--shard": axes.shard,
        "--recompute": axes.recompute not in ("", "none"),
        "--tuning plain": axes.tuning == "plain",
        "--cudnn off": axes.cudnn == "off",
        "--precision fp8": axes.precision == FP8,
    }
    return next((option for option, departs in departures.items() if departs), None)


def memory_of(case: Case) -> int | str:
    """Return the bytes of a case's fullest rank, or the reason that they are not known."""
    axes, definition = case.axes, case.definition
    if axes.largest_batch:
        return "its batch is found only on the device"
    if (computed := estimated_bytes(case) or _probe_bytes(case)) is not None:
        return computed
    if definition.program or definition.digest:
        return f"the memory of {'a command' if definition.program else 'a workload file'} is not known"
    if not (footprint := footprints.table().get(_row_name(case) or "")):
        return "its memory has not been measured"
    if setting := _unmeasured_setting(case):
        return f"memory has not been measured with {setting}"
    peak = footprint.peak_bytes(
        is_half=axes.precision in _HALF,
        batch=axes.batch,
        micro_batch=axes.micro_batch,
        ranks=axes.ranks if definition.trains else 1,
        is_sharded=axes.ranks > 1 and case.strategy.definition == "fsdp",
    )
    return peak or f"memory has not been measured with --strategy {case.strategy.name}"
