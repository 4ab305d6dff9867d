"""Reads logs of the older tools with every reader, paired with reading them with only their own."""

import functools
import sys
import tempfile
import time
from pathlib import Path

from large_log import caffe, generate, horovod, sockeye
from paired import paired_rounds, show

from trainmark.importers.lines import Bytes
from trainmark.importers.registry import READERS, read_log

BYTES, ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 5 * 10**7, 7
OLDER = [name for name, reader in READERS.items() if not reader.signs]


def seconds(path, names):
    start = time.process_time()
    [found] = read_log("log", Bytes(path), names, {})
    assert found.rate == 1000, found.reason
    return time.process_time() - start


if __name__ == "__main__":
    met = []
    for pieces in (horovod, caffe, sockeye):
        with tempfile.TemporaryDirectory() as scratch:
            generate(path := Path(scratch, "log"), pieces(), BYTES)
            pairs = paired_rounds(
                *(functools.partial(seconds, path, names) for names in (OLDER, READERS)), ROUNDS
            )
        ratios = [every / older for older, every in pairs]
        met.append(show(f"{pieces.__name__}: time with every reader", ratios, "times", at_most=1.25))
    sys.exit(not all(met))
