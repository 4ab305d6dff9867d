"""Handles every difference between PyTorch releases, from 2.1 on."""

from __future__ import annotations

import contextlib
import datetime
import functools
import importlib
import inspect
import os
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch

from ...host.machine import cpu_has
from ...protocol import UnsupportedError

VERSION = tuple(int(number) for number in torch.__version__.split(".")[:2])
MIN_VERSION = (2, 1)
HAS_AMD_TF32 = VERSION >= (2, 7)


def is_in_bad_fork() -> bool:
    """Return whether this process was forked after CUDA or XPU was initialised, and so cannot use it."""
    modules = (getattr(torch, kind, None) for kind in ("cuda", "xpu"))
    return any(getattr(module, "_is_in_bad_fork", bool)() for module in modules)


def cuda_device_count() -> int:
    """Return the number of devices that CUDA can use.

    PyTorch's own function asks NVML, which also lists GPUs that MIG has partitioned.
    """
    return torch._C._cuda_getDeviceCount() if torch.cuda.is_available() else 0


def autocast_switch(kind: str) -> Callable[[bool], None]:
    """Return a function that turns autocast on and off much more cheaply than the context manager."""
    if VERSION >= (2, 4):
        return functools.partial(torch.set_autocast_enabled, kind)
    return torch.set_autocast_cpu_enabled if kind == "cpu" else torch.set_autocast_enabled


def why_no_autocast(kind: str, precision: str) -> str | None:
    """Return the reason that this PyTorch release has no autocast for the precision, or None if it has."""
    min_version = {
        ("cpu", "fp16"): (2, 3),
        ("xpu", "fp16"): (2, 5),
        ("xpu", "bf16"): (2, 5),
        ("mps", "fp16"): (2, 8),
        ("mps", "bf16"): (2, 6),
    }.get((kind, precision), MIN_VERSION)
    if min_version > VERSION:
        major, minor = min_version
        return f"{precision} on {kind} needs PyTorch {major}.{minor} or later, not {torch.__version__}"
    return None


def make_scaler(kind: str) -> Any:
    """Return a `GradScaler`, which does loss scaling for fp16."""
    return torch.amp.GradScaler(kind) if VERSION >= (2, 3) else torch.cuda.amp.GradScaler()


def has_fused(optimizer: str, kind: str, weights: list[torch.Tensor]) -> bool:
    """Return whether the optimizer has a fused implementation for these weights on this kind of device."""
    if VERSION < (2, 5) and any(not weight.is_contiguous() for weight in weights):
        return False  # these releases can refuse a channels-last weight whose gradient has other strides
    if optimizer == "SGD" and any(hasattr(weight, "placements") for weight in weights):
        return False  # it has no rule for sharded weights
    min_versions = {
        "cuda": (2, 3) if optimizer == "SGD" else (2, 1),
        "cpu": (2, 4),
        "xpu": (2, 6),
        "mps": (2, 8),
    }
    return kind in min_versions and min_versions[kind] <= VERSION


def ddp_without_buffer_broadcast() -> dict[str, Any]:
    """Return the keyword argument that stops DDP from broadcasting buffers before each forward pass."""
    options = inspect.signature(torch.nn.parallel.DistributedDataParallel.__init__).parameters
    return {"forward_sync_buffers" if "forward_sync_buffers" in options else "broadcast_buffers": False}


def sharding() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return FSDP's `fully_shard` and `init_device_mesh`, or raise UnsupportedError before PyTorch 2.6."""
    if VERSION < (2, 6):
        raise UnsupportedError(f"fsdp needs PyTorch 2.6 or later, and this stack has {torch.__version__}")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard, init_device_mesh


def require_layouts() -> None:
    # 2.8 gives experts on several ranks the wrong gradients, and the pipelines of 2.9 fail on Gloo.
    if VERSION < (2, 10):
        raise UnsupportedError(
            f"large language models and layouts need PyTorch 2.10 or later, not {torch.__version__}"
        )


def tcp_store(*arguments: Any, **options: Any) -> Any:
    """Return a `TCPStore`. The default server of some releases, such as 2.4, takes no listening socket."""
    distributed: Any = torch.distributed
    try:
        return distributed.TCPStore(*arguments, **options)
    except NotImplementedError:
        return distributed.TCPStore(*arguments, **options, use_libuv=False)


def set_group_timeout(timeout: datetime.timedelta, group: Any) -> None:
    """Set how long a process group's collectives wait. It needs PyTorch 2.8."""
    c10d: Any = torch.distributed.distributed_c10d
    (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(timeout, group)


def sharded_by_rows(shards: dict[str, torch.Tensor], kind: str, ranks: int) -> dict[str, Any]:
    """Return each rank's tensors as DTensors that share their memory, as FSDP holds its weights."""
    dtensors: Any = importlib.import_module(
        f"torch.distributed.{'tensor' if VERSION >= (2, 5) else '_tensor'}"
    )
    mesh = dtensors.DeviceMesh(kind, list(range(ranks)))
    return {
        name: dtensors.DTensor.from_local(shard, mesh, [dtensors.Shard(0)], run_check=False)
        for name, shard in shards.items()
    }


def checkpoint_function(name: str, group: Any) -> Callable[..., Any]:
    """Return `save` or `load` of `torch.distributed.checkpoint`, for a process group or for a lone rank."""
    dcp = importlib.import_module("torch.distributed.checkpoint")
    function = getattr(dcp, name, None) or getattr(dcp, f"{name}_state_dict")
    is_told = "no_dist" in inspect.signature(function).parameters  # other releases find it out
    return functools.partial(function, process_group=group, **({"no_dist": not group} if is_told else {}))


def save_without_checksums() -> None:
    """Stop `torch.save` from computing a CRC-32, which `torch.load` never checks. It needs PyTorch 2.6."""
    if hasattr(torch.serialization, "set_crc32_options"):
        torch.serialization.set_crc32_options(False)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    if VERSION >= (2, 4):
        return torch.nn.functional.rms_norm(x, weight.shape, weight.to(x.dtype), epsilon)
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def causal_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Return causal grouped-query attention, in which several query heads share one key head.

    Only some fused kernels accept shared heads. For the others, the keys and values are repeated.
    """
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    has_flash = query.is_cuda and not torch.version.hip and query.dtype == torch.bfloat16
    if (has_flash and VERSION >= (2, 5)) or (query.is_cpu and VERSION >= (2, 9)):
        return attend(query, key, value, enable_gqa=True)
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    return attend(query, key, value)


@contextlib.contextmanager
def compiling_around(recurrent: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Let torch.compile compile the code around recurrent layers.

    By default it gives up on any function that names a recurrent layer. In this context it only breaks the
    graph there.
    """
    with contextlib.ExitStack() as undo:
        if VERSION >= (2, 5):  # before, it would trace into the layer regardless
            undo.enter_context(torch._dynamo.config.patch(allow_rnn=True))
            for layer in set(recurrent):
                layer.forward = torch.compiler.disable(layer.forward)
                undo.callback(vars(layer).pop, "forward", None)
        yield


def backward_outside_autocast() -> contextlib.AbstractContextManager[Any]:
    """Return a context that tells the compiler that the backward pass runs outside autocast.

    Otherwise it traces the backward pass under the autocast of the forward pass.
    """
    import torch._functorch.config as config

    if not hasattr(config, "backward_pass_autocast"):
        return contextlib.nullcontext()
    return config.patch(backward_pass_autocast="off")  # type: ignore[no-any-return]


def is_compiling() -> bool:
    return bool(torch.compiler.is_compiling() if VERSION >= (2, 3) else torch._dynamo.is_compiling())


def compiled_graphs() -> int:
    """Return the number of graphs that torch.compile has compiled in this process."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def cpu_has_native(precision: str) -> bool:
    """Return whether the CPU computes in this half precision without emulating it."""
    name = f"_is_mkldnn_{precision}_supported"
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, name)):
        return False
    supported = bool(getattr(torch.ops.mkldnn, name)())
    if precision == "bf16" and os.uname().machine == "x86_64":
        # oneDNN also accepts bf16 on early AVX-512 processors, by converting it.
        return supported and cpu_has("bf16")
    return supported


def device_uuid(properties: Any) -> str | None:
    """Return the UUID in a device's properties, or None if it is missing or all zeros."""
    uuid = getattr(properties, "uuid", None)
    return str(uuid) if uuid and str(uuid).strip("0-") else None


def forbid_fused_transformer(kind: str) -> None:
    """Stop PyTorch's encoder layers from running as one operator, which ignores a CPU's autocast.

    PyTorch avoids it by itself only under CUDA's autocast. Older releases have no switch, so on a CPU
    they get that autocast, which leaves a CPU's tensors alone.
    """
    if hasattr(torch.backends, "mha"):
        torch.backends.mha.set_fastpath_enabled(False)
    elif kind == "cpu":
        torch.set_autocast_enabled(True)


def set_cudnn(enabled: bool) -> None:
    torch.backends.cudnn.enabled = enabled
    if not enabled and hasattr(torch.backends.cuda, "enable_cudnn_sdp"):
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN attention obeys only this switch


def set_tf32(allowed: bool) -> None:
    """Allow or forbid TF32 for matmuls and convolutions, and remove variables that would force it on."""
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # some containers force TF32 with it
    if os.environ.get("NVIDIA_TF32_OVERRIDE", "0") != "0":
        del os.environ["NVIDIA_TF32_OVERRIDE"]  # and some job scripts with this
    if torch.version.hip:  # PyTorch 2.7 and 2.8 ignore the flag below without this
        os.environ["HIPBLASLT_ALLOW_TF32"] = str(int(allowed))
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    torch.backends.cudnn.allow_tf32 = allowed


def fp32_modes(kind: str) -> dict[str, str]:
    """Return the precision that the backend is set to use for fp32 operands, by family of operators."""
    backends: Any = torch.backends
    if VERSION >= (2, 9):
        holders = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
        if kind != "cuda":
            holders = (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)
        modes = [
            {"ieee": "fp32", "none": "fp32"}.get(holder.fp32_precision, holder.fp32_precision)
            for holder in holders
        ]
    elif kind == "cuda":
        flags = (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cudnn.allow_tf32)
        modes = ["tf32" if flag else "fp32" for flag in flags]
    else:
        modes = ["bf16" if torch.get_float32_matmul_precision() == "medium" else "fp32", "fp32", "fp32"]
    return dict(zip(("matrix", "convolution", "recurrent"), modes))


def require_supported_release() -> None:
    if VERSION < MIN_VERSION:
        raise UnsupportedError(f"PyTorch 2.1 or later is needed, and this stack has {torch.__version__}")
