"""The output of `list`: the available workloads and frameworks."""

import shlex
import sys
from dataclasses import dataclass

from trainmark.analysis.report import SuiteName
from trainmark.plan import catalog
from trainmark.plan.files.suite import Entry, Suite
from trainmark.plan.llm.hf_config import read_architecture
from trainmark.plan.options.frameworks import FRAMEWORKS, LIMITS, TORCH
from trainmark.plan.options.types import is_config_name
from trainmark.present.document import Document, Table
from trainmark.present.formats import View
from trainmark.store.records import FORMAT
from trainmark.worker.host.packages import installed_version
from trainmark.worker.protocol import FP8, PRECISIONS, SIZES, is_file_name


@dataclass(frozen=True)
class ListedWorkload:
    name: str
    weight: float
    unit: str | None  # None for a user's file, which only a run loads
    batch: dict[str, int]
    precision: str | None
    precisions: list[str]
    reads: str | None
    tags: list[str]
    summary: str
    frameworks: list[str]  # that are known to run it


@dataclass(frozen=True)
class ListedFramework:
    id: str
    version: str | None  # in the driver's own stack
    runs: str
    cannot: list[str]
    install: str


@dataclass(frozen=True)
class Listing:
    format: int
    suite: SuiteName
    workloads: list[ListedWorkload]
    frameworks: list[ListedFramework]


def _precisions(definition: catalog.Definition) -> list[str]:
    usual = [name for name in PRECISIONS if not (definition.architecture and name == "fp16")]
    return [*usual, *([FP8] if definition.takes_fp8 else [])] if definition.has_precision else []


def _listed(name: str, entry: Entry) -> ListedWorkload:
    target = entry.workload or name
    if entry.command or is_file_name(target):
        return ListedWorkload(
            name=name,
            weight=0.0 if entry.is_inference else entry.weight,
            unit=f"{entry.counts}/s{' (inference)' if entry.is_inference else ''}" if entry.command else None,
            batch=entry.batch,
            precision=entry.precision,
            precisions=[*PRECISIONS] if entry.takes("precision") or entry.script or not entry.command else [],
            reads=None,
            tags=entry.tags,
            summary=shlex.join(entry.command) or target,
            frameworks=[] if entry.command else [TORCH],
        )
    definition = catalog.built_in().get(target, catalog.CLASSIFIER)
    if is_config_name(target):
        definition = catalog.from_config(target, read_architecture(target))
    return ListedWorkload(
        name=name,
        weight=entry.weight,
        unit=f"{definition.unit}/s",
        batch={**definition.batch, **entry.batch},
        precision=entry.precision
        or entry.accelerator_precision
        or definition.accelerator_precision
        or definition.precision,
        precisions=_precisions(definition),
        reads=definition.reads,
        tags=entry.tags,
        summary=definition.summary,
        frameworks=[*FRAMEWORKS] if definition.translates else [TORCH],
    )


def _framework(name: str) -> ListedFramework:
    framework = FRAMEWORKS[name]
    versions = [installed_version(package, package) for package in framework.packages]
    cannot = [] if name == TORCH else [*LIMITS.values()]
    return ListedFramework(
        name,
        versions[0] if all(versions) else None,
        framework.runs,
        cannot,
        framework.install_command(sys.executable),
    )


def make_listing(suite: Suite) -> Listing:
    """List the suite's workloads, then the other built-in ones with weight 0, and the frameworks."""
    others = {name: Entry(weight=0) for name in catalog.built_in() if name not in suite.workloads}
    workloads = [_listed(name, entry) for name, entry in {**suite.workloads, **others}.items()]
    return Listing(FORMAT, SuiteName(suite.name, suite.version), workloads, [*map(_framework, FRAMEWORKS)])


def _workloads(listing: Listing) -> Table:
    rows = [
        [
            workload.name,
            f"{workload.weight:g}",
            workload.unit,
            "/".join(str(workload.batch.get(size, "-")) for size in SIZES),
            workload.precision if workload.precisions else "-",
            workload.reads or "-",
            workload.summary,
        ]
        for workload in listing.workloads
    ]
    return Table(["workload", "weight", "unit", "batch", "precision", "reads", "what it is"], rows)


def _listing_document(listing: Listing) -> Document:
    translated = [workload.name for workload in listing.workloads if len(workload.frameworks) > 1]
    large = [name for name, definition in catalog.built_in().items() if definition.architecture]
    return [
        _workloads(listing),
        f"Weights are those of the suite {listing.suite.name}, version {listing.suite.version}. "
        "Batches are for the sizes full, small and tiny. `reads` is what --data can give. "
        "Where the precision is bf16, a CPU or an accelerator that lacks it takes fp32.",
        "Also by name: any torchvision classifier (resnet50, inception_v3, vit_b_16, ...), "
        "which reads images, "
        f"and the path of your own .py file. All take --batch and --ranks, "
        "and most with a model take --strategy, --link-rate and --precision "
        f"({', '.join(PRECISIONS)}).",
        f"The large language models ({', '.join(large)}, or the path of a Hugging Face config.json) run on "
        "all devices, in a layout that fits. In place of --strategy they take --tp, --pp, --ep and --shard, "
        "and they take --sequence, --recompute and --layers. They run in fp8, as matmul does, "
        "but not in fp16.",
        Table(
            ["framework", "runs with", "version here"],
            [
                [framework.id, framework.runs, framework.version or f"missing: {framework.install}"]
                for framework in listing.frameworks
            ],
        ),
        f"JAX and TensorFlow run {', '.join(translated)}, "
        "the convolutional classifiers, and your own network if it can be traced. "
        f"They cannot run {', '.join(LIMITS.values())}.",
    ]


LISTING = View(_listing_document, _workloads)
