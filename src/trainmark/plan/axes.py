"""The table of axes.

Options, case ids, repeat commands, `selftest`, the web form and the worker's `Spec` are made from it. The
typed records `Plan`, `Axes` and `Spec` have a field of each axis's name, and a test holds them to the table.
`trainmark --help` imports this module, so it imports nothing that is slow to load.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from trainmark.plan.catalog import Definition


def _unchanged(value: Any) -> Any:
    return value


def _trains(definition: "Definition") -> bool:
    return definition.trains


def _has_model(definition: "Definition") -> bool:
    return definition.has_model


def _always(definition: "Definition") -> bool:
    return True


def _is_large_model(definition: "Definition") -> bool:
    return definition.architecture is not None


class AxisRule(NamedTuple):
    """How one field of a case's `Axes` is asked for, named and passed on. The defaults suit a plain axis."""

    name: str
    default: Any
    # What a value other than the default adds to a case's id. It may hold {value} as it is, {slug} for free
    # text, {spelled} for free text that stays readable like ddp:0.5, {dotted} for a name with a colon, or
    # {params} for names with their values.
    id_part: str
    # These four describe the option that takes a list. A field that has one value in a run has none.
    label: str = ""
    metavar: str = ""
    help: str = ""
    choices: tuple[str, ...] = ()  # what the web form offers, unless it looks the values up
    # A workload to which it does not apply runs once, at the default.
    applies: Callable[["Definition"], bool] = _has_model
    changes_work: bool = True  # scores that differ in it are not of the same work
    of_our_loop: bool = True  # an external command ignores it, and an imported log does not state it
    torch_only: str = ""  # the words for its other values, if only PyTorch can run them
    to_spec: Callable[[Any], Any] | None = _unchanged  # None if `Spec` has no such field or gets it otherwise
    id_omits: Any = None  # another value than the default that adds nothing to an id


def _single(name: str, default: Any, id_part: str, *, in_spec: bool, changes_work: bool = False) -> AxisRule:
    to_spec = _unchanged if in_spec else None
    return AxisRule(name, default, id_part, changes_work=changes_work, of_our_loop=False, to_spec=to_spec)


def _degree(name: str, label: str, text: str, applies: Callable[["Definition"], bool]) -> AxisRule:
    """Return the rule of a kind of parallelism. Its value is 0 in a case that has no layout."""
    return AxisRule(
        name,
        default=0,
        id_part=name + "{value}",
        label=label,
        metavar="N,...",
        help=f"Axis: {text} [default: chosen]",
        applies=applies,
        changes_work=False,
        to_spec=lambda degree: degree or 1,
        id_omits=1,
    )


# The rows are in the order of the parts of a case's id. Ids name stored folders, so a new row goes last.
TABLE = (
    _single("size", "", "{value}", in_spec=True),
    AxisRule(
        "batch",
        default=0,
        id_part="b{value}",
        label="Batches, or max",
        metavar="N,...",
        help="Axis: the batch of each data-parallel replica, or max for the largest that fits.",
        applies=_always,
        of_our_loop=False,
    ),
    AxisRule(
        "precision",
        default="",
        id_part="{value}",
        label="Precision",
        metavar="P,...",
        help="Axis: fp32, tf32, fp16, bf16 or fp8.",
        applies=lambda definition: definition.has_precision,
        of_our_loop=False,
    ),
    AxisRule(
        "ranks",
        default=1,
        id_part="r{value}",
        label="Ranks",
        metavar="N,...",
        help="Axis: processes that train one model together.",
        applies=_always,
        changes_work=False,
        of_our_loop=False,
    ),
    _single("copies", 1, "x{value}", in_spec=True),
    AxisRule(
        "data",
        default="generated",
        id_part="data.{slug}",
        label="Data",
        metavar="PATH",
        help="Axis, by repeating: a set of images, a text, a parallel corpus, or synthetic.",
        applies=lambda definition: bool(definition.reads),
        to_spec=None,
    ),
    AxisRule(
        "loader",
        default="fast",
        id_part="loader.{value}",
        label="Loader",
        metavar="NAME,...",
        help="Axis: fast, stock (the framework's usual pipeline) or gpu.",
        choices=("fast", "stock", "gpu"),
        applies=lambda definition: definition.reads == "images",
        torch_only="--loader stock or gpu",
    ),
    _single("cold", False, "cold", in_spec=True, changes_work=True),
    AxisRule(
        "strategy",
        default="ddp",
        id_part="{spelled}",
        label="Strategy",
        metavar="NAME[:MB],...",
        help="Axis: ddp, ddp-fp16, fsdp, horovod, layerwise, priority, priority-dense, none or a .py file.",
        applies=_trains,
        to_spec=None,
    ),
    AxisRule(
        "link_rate",
        default="none",
        id_part="link.{spelled}",
        label="Link rate",
        metavar="RATE,...",
        help="Axis: join local ranks by links of 100mbit, 1gbit, ..., or none.",
        choices=("none", "100mbit", "400mbit", "1gbit", "10gbit"),
        applies=lambda definition: definition.trains or definition.joins_ranks,
        to_spec=None,
    ),
    AxisRule(
        "framework",
        default="torch",
        id_part="{dotted}",
        label="Framework",
        metavar="NAME,...",
        help="Axis: torch, jax, tensorflow or tensorflow:xla.",
    ),
    AxisRule(
        "cudnn",
        default="on",
        id_part="nocudnn",
        label="cuDNN",
        metavar="on,off",
        help="Axis: off runs PyTorch on bare CUDA.",
        choices=("on", "off"),
        torch_only="--cudnn off",
        to_spec=lambda value: value == "on",
    ),
    AxisRule(
        "tuning",
        default="tuned",
        id_part="{value}",
        label="Tuning",
        metavar="NAME,...",
        help="Axis: tuned, plain (the textbook loop), compiled or max (also CUDA graphs).",
    ),
    _single("global_batch", None, "g{value}", in_spec=False),
    _single("micro_batch", None, "m{value}", in_spec=False),
    AxisRule(
        "stack",
        default="default",
        id_part="stack.{slug}",
        label="Stack",
        metavar="NAME,...",
        help="Axis: software stacks of the site file.",
        applies=_always,
        changes_work=False,
        of_our_loop=False,
        to_spec=None,
    ),
    _single("host", None, "host.{slug}", in_spec=False),
    _single("partition", None, "partition.{slug}", in_spec=False),
    _degree(
        "tp",
        "Tensor parallelism",
        "ranks that divide each layer of a large language model.",
        lambda definition: definition.has_tensor_parallel_plan,
    ),
    _degree("pp", "Pipeline parallelism", "ranks in a pipeline of its layers.", _is_large_model),
    _degree(
        "ep",
        "Expert parallelism",
        "ranks over which its experts are spread.",
        lambda definition: bool(definition.architecture and definition.architecture.experts),
    ),
    AxisRule(
        "shard",
        default=0,
        id_part="shard{value}",
        label="Replicas in an FSDP group",
        metavar="N,...",
        help="Axis: data-parallel replicas in one FSDP group. Fewer than all is HSDP.",
        applies=_trains,
        changes_work=False,
        torch_only="--shard or --tp",
    ),
    AxisRule(
        "sequence",
        default=0,
        id_part="seq{value}",
        label="Sequence, tokens",
        metavar="N,...",
        help="Axis: tokens in a sequence of a large language model. [default: 8192 at full]",
        applies=_is_large_model,
    ),
    AxisRule(
        "recompute",
        default="",
        id_part="recompute.{value}",
        label="Recompute",
        metavar="MODE,...",
        help="Axis: activations to compute again in the backward pass: none, selective or full.",
        choices=("none", "selective", "full"),
        applies=lambda definition: definition.takes_recompute,
        changes_work=False,
        torch_only="--recompute",
    ),
    _single("layers", None, "layers{value}", in_spec=False, changes_work=True),
    _single("sweep", False, "sweep", in_spec=True, changes_work=True),
    _single("params", "", "{params}", in_spec=True, changes_work=True),  # each of them can vary by itself
    _single("forward_only", False, "forward", in_spec=True, changes_work=True),
)

# The axes that a plan can vary.
AXES = {axis.name: axis for axis in TABLE if axis.help}
LOOP_AXES = tuple(axis.name for axis in TABLE if axis.of_our_loop)
WORK_AXES = tuple(axis.name for axis in TABLE if axis.changes_work)
# How a step is divided. For a large language model, the planner chooses those that are not given.
LAYOUT_AXES = ("tp", "pp", "ep", "shard", "recompute")
TORCH_ONLY_AXES = tuple(axis for axis in TABLE if axis.torch_only)
PARAM_PREFIX = "param."


def param_axis(name: str) -> str:
    """Return the name of the axis along which a param varies. A param may be called `tp`, like an axis."""
    return PARAM_PREFIX + name


def starting_with(*names: str) -> list[AxisRule]:
    """Return the axes that a plan can vary: these first, and the others in the table's order.

    Cases, scores and repeat commands each have an order that stored results show. A new axis comes last.
    """
    return [AXES[name] for name in dict.fromkeys([*names, *AXES])]
