"""The frameworks, under their stable ids, and what each cannot do."""

import shlex
from dataclasses import dataclass

TORCH = "torch"


@dataclass(frozen=True)
class Framework:
    title: str
    packages: tuple[str, ...]
    for_gpus: str  # what to install instead, for NVIDIA's
    runs: str

    def install_command(self, python: str, device: str = "cpu") -> str:
        packages = self.for_gpus if device == "cuda" else " ".join(self.packages)
        return f"{shlex.quote(python)} -m pip install {packages}"


FRAMEWORKS = {
    TORCH: Framework("PyTorch", ("torch",), "torch", "the workload's own code"),
    "jax": Framework("JAX", ("jax", "optax"), "'jax[cuda12]' optax", "jax.jit and Optax"),
    "tensorflow": Framework("TensorFlow", ("tensorflow",), "'tensorflow[and-cuda]'", "tf.function"),
    "tensorflow:xla": Framework(
        "TensorFlow", ("tensorflow",), "'tensorflow[and-cuda]'", "tf.function with XLA"
    ),
}
ALIASES = {"pytorch": TORCH, "tf": "tensorflow", "tf:xla": "tensorflow:xla"}
# Of every framework but PyTorch.
LIMITS = {
    "workload": "workloads that cannot be traced",
    "strategy": "a --strategy other than ddp",
    "loader": "--loader stock or gpu",
    "cudnn": "--cudnn off",
    "device": "--device xpu or mps",
}


def family(framework: str) -> str:
    """The library that runs it."""
    return framework.partition(":")[0]


def why_not(framework: str, *, has_own_strategy: bool, loader: str, cudnn: str) -> str | None:
    used = {"strategy": has_own_strategy, "loader": loader != "fast", "cudnn": cudnn == "off"}
    lacking = [LIMITS[name] for name, is_used in used.items() if is_used and framework != TORCH]
    return f"{lacking[0]} needs --framework torch" if lacking else None
