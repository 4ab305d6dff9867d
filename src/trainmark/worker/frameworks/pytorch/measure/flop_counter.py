"""Counts the FLOPs of a step operator by operator, by precision and by device.

The precision comes from the operands' types. Output types mislead: under autocast a GRU returns fp32 while
its matmuls run in half precision.
"""

from __future__ import annotations

import collections
import math
import sys
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from ....protocol import FP8
from .. import devices
from . import traffic

_TYPES = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def _precision_of(operand: Tensor) -> str:
    name = str(operand.dtype).split(".")[-1]
    return FP8 if name.startswith("float8") else _TYPES.get(operand.dtype, name)


class Work(NamedTuple):
    """The FLOPs of one call of an operator, with its operands and its family, such as "convolution"."""

    family: str
    operands: tuple[Tensor, ...]
    flops: int


Rule = Callable[[Any, Any], Work]


def _product(first: int) -> Rule:
    def rule(args: Any, out: Any) -> Work:
        left, right = args[first : first + 2]
        return Work("matrix", (left, right), 2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1))

    return rule


def _linear(args: Any, out: Any) -> Work:
    return Work("matrix", (args[0], args[1]), 2 * args[0].numel() * args[1].shape[0])


def _linear_backward(args: Any, out: Any) -> Work:
    return Work("matrix", (args[0], args[2]), 2 * args[0].numel() * args[2].shape[0] * sum(args[3][:2]))


def _convolution_flops(image: Tensor, weight: Tensor, result: Tensor, transposed: bool) -> int:
    positions = image if transposed else result
    return 2 * weight.numel() * positions.shape[0] * math.prod(positions.shape[2:])


def _convolution(args: Any, out: Any) -> Work:
    return Work("convolution", (args[0], args[1]), _convolution_flops(args[0], args[1], out, args[6]))


def _convolution_backward(args: Any, out: Any) -> Work:
    gradient, image, weight = args[:3]
    flops = _convolution_flops(image, weight, gradient, args[7]) * sum(args[10][:2])
    return Work("convolution", (gradient, image, weight), flops)


def _recurrent(sequence: int, weights: int | slice, passes: int) -> Rule:
    """A fused recurrent operator applies each of its weight matrices once to each token."""

    def rule(args: Any, out: Any) -> Work:
        tokens = args[sequence].numel() // args[sequence].shape[-1]
        matrices = [weight for weight in args[weights] if weight.dim() == 2]
        flops = 2 * tokens * passes * sum(matrix.numel() for matrix in matrices)
        return Work("recurrent", (args[sequence], *matrices), flops)

    return rule


def _attention(args: Any, backward: bool) -> Work:
    query, key, value = args[int(backward) : int(backward) + 3]
    pairs = math.prod(query.shape[:-1]) * key.shape[-2]
    flops = 2 * pairs * (query.shape[-1] + value.shape[-1])
    return Work("matrix", (query, key, value), flops * (2 if backward else 1))


def _fused_transformer(*weights: int) -> Rule:
    """Without gradients, PyTorch's self-attention and its encoder layer are each one operator."""

    def rule(args: Any, out: Any) -> Work:
        x, matrices = args[0], [args[position] for position in weights]
        lengths = [len(row) for row in x.unbind()] if x.is_nested else [x.shape[1]] * len(x)
        flops = 2 * sum(lengths) * sum(matrix.numel() for matrix in matrices)
        attention = 4 * matrices[0].shape[1] * sum(length**2 for length in lengths)
        return Work("matrix", (x, *matrices), flops + attention)

    return rule


_RULES: dict[str, Rule] = {
    "_native_multi_head_attention": _fused_transformer(5, 7),
    "_transformer_encoder_layer_fwd": _fused_transformer(3, 5, 14, 16),
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm"), _product(0)),
    **dict.fromkeys(("addmm", "addbmm", "baddbmm", "addmv", "_addmm_activation"), _product(1)),
    "linear": _linear,
    "linear_backward": _linear_backward,
    "convolution": _convolution,
    "_convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), _recurrent(0, 1, passes=1)),
    **dict.fromkeys(("_cudnn_rnn_backward", "miopen_rnn_backward"), _recurrent(0, 1, passes=2)),
    "mkldnn_rnn_layer": _recurrent(0, slice(1, 3), passes=1),
    "mkldnn_rnn_layer_backward": _recurrent(0, slice(1, 3), passes=2),
    "_lstm_mps": _recurrent(0, 2, passes=1),
    "lstm_mps_backward": _recurrent(5, 8, passes=2),
}


def work_of(name: str, args: Any, out: Any) -> Work | None:
    """Return the work of one call of an ATen operator, or None if its FLOPs are not counted."""
    if name.startswith("_scaled_dot_product_"):
        return _attention(args, backward=name.endswith("_backward"))
    rule = _RULES.get(name.rstrip("_"))
    return rule(args, out) if rule else None


def _is_recomputing() -> bool:
    """Whether activation checkpointing is running a forward pass again, inside backward."""
    if not torch.is_grad_enabled() or torch._C._current_graph_task_id() == -1:
        return False
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename != checkpoint.__file__:
        frame = frame.f_back
    return frame is not None


def _reads_device(name: str, args: Any, out: Any) -> bool:
    """Return whether the operator reads a value from the device to the host."""
    if name in ("_local_scalar_dense", "nonzero", "equal"):
        return not args[0].is_cpu
    source = {"_to_copy": 0, "copy_": 1}.get(name)
    return source is not None and out.is_cpu and not getattr(args[source], "is_cpu", True)


class FlopCounter(TorchDispatchMode):
    """A context that counts the FLOPs, operators and sent bytes of the code that runs in it."""

    def __init__(self, device: torch.device, is_outside_model: Callable[[], bool] = lambda: False) -> None:
        """No FLOPs are counted while `is_outside_model` returns True."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._is_outside_model = device, is_outside_model
        self.by_precision: collections.Counter[str] = collections.Counter()
        self.by_device: collections.Counter[str] = collections.Counter()
        self.sent_by_parallelism: dict[str, float] = collections.defaultdict(float)
        self.recomputed_flops = self.operators = self.products = 0
        self.reads_device = False

    @property
    def sent_bytes(self) -> float:
        return sum(self.sent_by_parallelism.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            # A wrapper such as DTensor or float8's goes first, and what it really runs then comes here.
            return NotImplemented
        out, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if isinstance(out, FakeTensor) or any(issubclass(kind, FakeTensor) for kind in types):
            return out  # DTensor tries an operator on these, to learn its result's shape
        self.operators += not func.is_view
        self.reads_device |= _reads_device(name, args, out)
        if sent := traffic.sent_bytes(func.namespace, name, args):
            self.sent_by_parallelism[traffic.parallelism(func.namespace, name)] += sent
        work = work_of(name, args, out)
        if work and _is_recomputing():
            self.recomputed_flops += work.flops
        elif work and work.flops and not self._is_outside_model():
            self.products += 1
            names = sorted({_precision_of(operand) for operand in work.operands})
            precision = "+".join(names)
            operand_device = work.operands[0].device
            if precision == "fp32" and operand_device.type == self._device.type:
                precision = devices.fp32_modes(operand_device)[work.family]
            self.by_precision[precision] += work.flops
            self.by_device[str(operand_device)] += work.flops
        return out
