"""What the driver knows of a workload without importing it."""

import functools
import re
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, RootModel

from trainmark.plan.files import validation
from trainmark.plan.files.external_command import ExternalCommand
from trainmark.worker.llm.architecture import Architecture

SUITES = Path(__file__).parent.parent / "suites"
IMPORTED, COMMAND = "imported", "command"  # in place of a definition
_WITHOUT_BATCH_NORM = re.compile(r"alexnet|vgg\d+|(squeezenet|vit|swin|convnext).*")


class Definition(BaseModel):
    """What the driver knows of a workload: its code, unit, default batches and abilities."""

    model_config = ConfigDict(frozen=True)

    definition: str
    summary: str
    unit: str
    batch: dict[str, int]
    precision: str = "fp32"
    accelerator_precision: str | None = None  # instead, on an accelerator that has it
    reads: str | None = None
    generates: bool = False  # with no --data it reads generated JPEG files
    trains: bool = True
    multiplies: bool = False  # it has a precision although it does not train
    joins_ranks: bool = False  # unless told otherwise, it runs on all of the job's devices
    smaller_batches: list[int] = []  # that it also runs, unless told otherwise
    items_per_unit: float = 1.0
    classifies: bool = False
    translates: bool = False  # it is known to run in JAX and TensorFlow
    has_perplexity: bool = False  # its loss is a cross entropy over words
    scales: bool = False  # it runs on 1, 2, 4, ... ranks unless told otherwise
    digest: str | None = None  # of a user's file
    model: str | None = None  # torchvision's name for a classifier
    program: ExternalCommand | None = None
    # These say how it fits a device, not what it computes. So the repr, by which runs match, lacks them.
    splits: str | None = Field(default=None, repr=False)  # into micro-batches: "exactly" or "inexactly"
    recomputes: bool = Field(default=False, repr=False)  # its blocks' activations can be computed again
    memory_gib: float | None = Field(default=None, repr=False)  # at most, at full size in fp32
    has_tensor_parallel_plan: bool = Field(default=False, repr=False)
    # These came later, and would change the repr of every other workload.
    architecture: Architecture | None = Field(default=None, repr=False)  # of a large language model
    config: str | None = Field(default=None, repr=False)  # the Hugging Face file that it was read from
    sweep_batch: dict[str, int] = Field(default={}, repr=False)  # where a sweep ends, unless told otherwise
    spans_devices: bool = Field(default=False, repr=False)  # its one process uses all devices of a host
    is_inference: bool = Field(default=False, repr=False)  # it runs a model, and does not train it
    is_transformer: bool = Field(default=False, repr=False)  # besides the classifiers and the large models

    @property
    def has_model(self) -> bool:
        """Whether trainmark's own loop runs its model, to train it or for inference."""
        return self.trains or (self.is_inference and not self.program and self.definition != IMPORTED)

    @property
    def takes_forward_only(self) -> bool:
        return self.classifies or self.is_transformer or bool(self.architecture)

    @property
    def is_script(self) -> bool:
        """Whether it trains in a loop of its own. As for a command, `trains` is then false."""
        return bool(self.program and self.program.script)

    @property
    def takes_sweep(self) -> bool:
        return bool(self.sweep_batch)

    @property
    def takes_fp8(self) -> bool:
        return bool(self.architecture) or self.multiplies

    @property
    def takes_recompute(self) -> bool:
        return self.recomputes or (self.trains and bool(self.digest))

    @property
    def has_precision(self) -> bool:
        if self.is_script:  # it is checked against --precision even if it is not told of it
            return True
        return self.has_model or self.multiplies or bool(self.program and self.program.takes("precision"))


CLASSIFIER = Definition(
    definition="classifier:Classifier",
    summary="Any torchvision classifier, such as resnet50 or inception_v3",
    unit="images",
    batch={"full": 64, "small": 8, "tiny": 2},
    reads="images",
    classifies=True,
    translates=True,
)


def classifier(model: str) -> Definition:
    """Return the definition of a torchvision classifier."""
    splits = "exactly" if _WITHOUT_BATCH_NORM.fullmatch(model) else "inexactly"
    return CLASSIFIER.model_copy(update={"model": model, "splits": splits})


def synthetic(model: str) -> Definition:
    """Return the definition of a torchvision classifier as `trainmark synthetic` runs it."""
    return CLASSIFIER.model_copy(
        update={"definition": "synthetic:Synthetic", "model": model, "precision": "default", "reads": None}
    )


def from_config(path: str, model: Architecture) -> Definition:
    """Return the definition of the model that a Hugging Face config describes."""
    summary = f"A decoder of {model.parameters:,} parameters"
    return built_in()["llama8b"].model_copy(
        update={"summary": summary, "architecture": model, "config": path}
    )


def known_classifiers() -> list[str]:
    """Return torchvision's classifier names, to check a job on a login node that may lack torchvision."""
    return (SUITES / "classifiers.txt").read_text(encoding="utf-8").split()


@functools.cache
def built_in() -> dict[str, Definition]:
    """Return the definitions of the built-in workloads, by name."""
    return validation.load(RootModel[dict[str, Definition]], SUITES / "workloads.toml", "catalogue").root
