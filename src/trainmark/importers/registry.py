"""The table of log formats, and the reading of files whose format is detected from their content."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainmark.errors import UserError
from trainmark.importers.failure_patterns import Troubles
from trainmark.importers.lines import blocks
from trainmark.importers.logs.caffe import Caffe
from trainmark.importers.logs.headers import Headers
from trainmark.importers.logs.hf_trainer import HfTrainer
from trainmark.importers.logs.horovod import Horovod
from trainmark.importers.logs.megatron import Megatron
from trainmark.importers.logs.milabench import Milabench, is_skipped, join_copies
from trainmark.importers.logs.mllog import Mllog
from trainmark.importers.logs.mxnet import Mxnet
from trainmark.importers.logs.nccl_tests import NcclTests
from trainmark.importers.logs.serving import Serving
from trainmark.importers.logs.tf_cnn import TfCnn
from trainmark.importers.logs.torchtitan import Torchtitan
from trainmark.importers.repeats import without_inner_logs, without_repeats
from trainmark.importers.scanner import MAX_RUNS, Reader, Scan
from trainmark.importers.sources import Source, sources_in
from trainmark.importers.tables import rates
from trainmark.plan.options.import_options import ImportOptions
from trainmark.store.artifacts.observations import Observation

READERS: dict[str, type[Reader]] = {
    "horovod": Horovod,
    "tf_cnn_benchmarks": TfCnn,
    "sockeye": Mxnet,
    "mxnet": Mxnet,
    "caffe": Caffe,
    "milabench": Milabench,
    "nccl-tests": NcclTests,
    "torchtitan": Torchtitan,
    "megatron": Megatron,
    "hf-trainer": HfTrainer,
    "mllog": Mllog,
    "vllm": Serving,
    "sglang": Serving,
}
_TABLE_SUFFIXES = {".csv", ".tsv"}
_KNOWN = (
    "The known ones are nccl-tests, torchtitan, Megatron-LM, Hugging Face's Trainer, MLPerf's MLLOG, "
    "the serving benchmarks of vLLM and SGLang, Horovod's synthetic benchmarks, tf_cnn_benchmarks, Sockeye, "
    "MXNet, Caffe, milabench, and a CSV with the columns `workload` and `rate`."
)


def read_log(
    source: str, pieces: Iterable[bytes], names: Iterable[str], supplied: Mapping[str, Any]
) -> list[Observation]:
    """Return the runs that the readers of the named formats find in a log."""
    readers = dict.fromkeys(READERS[name] for name in names)
    return Scan(source, [Headers, Troubles, *readers], supplied).run(blocks(pieces))


def _read_source(
    file: Source, options: ImportOptions, originals: dict[bytes, Source]
) -> tuple[list[Observation], list[str]]:
    """Return the observations in a log or table, and a sentence for each thing that is left out.

    The file is read only once, so it may be a pipe. `originals` has the first file with each content.
    """
    source, start = os.fsencode(os.path.abspath(file.path)).decode(errors="replace"), bytearray()
    digest = hashlib.sha256()

    def pieces() -> Iterator[bytes]:
        for piece in file.content:
            start.extend(piece[: rates.MAX_BYTES + 1 - len(start)])
            digest.update(piece)
            yield piece

    found = without_inner_logs(read_log(source, pieces(), READERS, options.facts()))
    if file.content.is_broken:
        if not found:
            raise UserError(f"{file.path} is a compressed file that is damaged or cut short. Copy it again.")
        found[-1] = dataclasses.replace(found[-1], cut_short=True)
    try:
        found = found or rates.read_sheet(source, bytes(start), options.column, options.decimal_mark)
    except UserError as error:
        # A README or a GPU monitor's output can look like a table. A faulty CSV of rates must be corrected.
        is_csv = not _TABLE_SUFFIXES.isdisjoint(suffix.lower() for suffix in file.path.suffixes)
        if file.was_named or (is_csv and not isinstance(error, rates.NoRateColumnError)):
            raise
        return [], [f"{file.path} is left out, since it does not read as a table of rates. {error}"]
    # An archive often lies beside what was unpacked from it, and must not double the rounds.
    if found and (original := originals.setdefault(digest.digest(), file)).archive != file.archive:
        return [], [f"{file.path} is left out, since it is a copy of {original.path}."]
    notes = [f"{skipped.workload} is left out: {skipped.reason}." for skipped in filter(is_skipped, found)]
    return [observation for observation in found if not is_skipped(observation)], notes


def read_paths(
    paths: Sequence[Path], options: ImportOptions, say: Callable[[str], None]
) -> list[Observation]:
    """Return the observations in these files, folders and archives. `say` reports what is left out."""
    found: list[Observation] = []
    counts: dict[str, int] = {}  # so that a file that is given twice is not two rounds
    originals: dict[bytes, Source] = {}
    for given in (Path(os.path.expanduser(path)) for path in paths):
        has_result, notes, unknown = False, list[str](), list[Path]()
        for file in sources_in(given):
            if (real := os.path.realpath(file.path)) not in counts:
                observations, left_out = _read_source(file, options, originals)
                counts[real] = len(observations)
                found += observations
                notes += left_out
                unknown += [] if observations or left_out else [file.path]
            has_result = has_result or counts[real] > 0
            if len(found) > MAX_RUNS:
                raise UserError(f"These files hold more than the limit of {MAX_RUNS:,} runs. Import fewer.")
        for note in dict.fromkeys(notes):
            say(note)
        if not (has_result or notes):
            raise UserError(f"{given} holds no result in a known format. {_KNOWN}")
        for path in unknown:
            say(f"{path} is in no known format, and is left out.")
    if not found:
        raise UserError("Everything was left out, so there is no result to import. Give other files.")
    return list(join_copies(without_repeats(found, say)))
