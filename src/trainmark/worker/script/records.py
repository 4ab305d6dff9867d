"""What the worker records about a script beyond an ordinary `Measurement`. It needs no library."""

from __future__ import annotations

from dataclasses import dataclass, field

NEVER_STEPPED = (
    "trainmark sees only the step() of a torch.optim.Optimizer in the script's own process. "
    "Check that these arguments make it train; anything else can run as a suite's `command`"
)


@dataclass(frozen=True)
class ScriptEvidence:
    """What one process of a script did. It is the `details` of its `Measurement`."""

    command: list[str]
    items_per_step: int  # as the user stated it
    world_size: int  # of the script's own process group, or 0 if it made none
    backward_passes: float  # in a watched step
    idle_steps: int  # watched steps that had no arithmetic
    evaluations: int  # the timed steps before which it called `eval()` on a module
    saves: int  # the timed steps before which it called `torch.save`
    has_sharded_weights: bool = False
    sent_bytes: dict[str, float] = field(default_factory=dict)  # in a watched step, by collective
