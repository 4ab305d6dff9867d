"""Imports generated logs of 1 GB, paired with logs of a quarter of that.

In the dense ones the importer parses every line, or every third, which is the worst case for time.
"""

import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from paired import TRAINMARK, paired_rounds, show

BYTES, ROUNDS = 10**9, 3
CHATTER = (
    "[1,3]<stdout>:node07:4121:4188 [3] NCCL INFO AllReduce: opCount 1f3 count 2049000 datatype 7 op 0\n"
)


def horovod():
    yield "[1,0]<stdout>:Model: resnet50\n[1,0]<stdout>:Batch size: 64\n[1,0]<stdout>:Number of GPUs: 4\n"
    for n in itertools.count():
        yield f"{CHATTER * 50}[1,0]<stdout>:Iter #{n}: 250.0 img/sec per GPU\n"


def sockeye():
    line = "[2018-05-01 10:00:00,000:INFO:root:__call__] Epoch[0] Batch [{}]\tSpeed: 250.00 samples/sec\t{}\n"
    for n in itertools.count(1):
        yield line.format(n, "perplexity=123.456789") * 4


def caffe():
    lines = [
        "solver.cpp:218] Iteration {n} (1000 iter/s, 0.1s/100 iters), loss = 0.512345",
        "solver.cpp:237]     Train net output #0: loss = 0.512345 (* 1 = 0.512345 loss)",
        "sgd_solver.cpp:105] Iteration {n}, lr = 0.01",
    ]
    group = "".join(f"I0601 10:00:00.000000  4121 {line}\n" for line in lines)
    return (group.format(n=100 * n) for n in itertools.count())


def torchtitan():
    yield "[titan] 2025-06-04 11:02:37,404 - root - INFO - Building 1-D device mesh with ['dp_shard'], [4]\n"
    line = (
        "[rank0]:[titan] 2025-06-04 11:02:49,027 - root - INFO - step: {}  loss:  2.5000  grad_norm: 1.0000  "
        "memory: 30.89GiB(32.51%)  tps: 250  tflops: 367.39  mfu: 37.15%\n"
    )
    for n in itertools.count(1):
        yield line.format(n)


def megatron():
    line = (
        " [2025-06-04 11:02:49] iteration {}/99999999 | consumed samples: 512 | elapsed time per iteration "
        "(ms): 512.0 | learning rate: 1.000000E-04 | global batch size: 512 | lm loss: 2.500000E+00 | loss "
        "scale: 1.0 | grad norm: 1.000 | number of skipped iterations: 0 | number of nan iterations: 0 |\n"
    )
    return (line.format(n) for n in itertools.count(1))


# Each has a rate of 1,000.
LOGS = {
    "Horovod among NCCL's debug lines": horovod,
    "dense Caffe": caffe,
    "dense Sockeye": sockeye,
    "dense torchtitan": torchtitan,
    "dense Megatron-LM": megatron,
}


def generate(path, pieces, size):
    with path.open("w") as file:
        while size > 0:
            size -= file.write(next(pieces))


def imported(path):
    """Import a log, and return the seconds and the peak memory in MB that it took."""
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile() as report:
        start = time.perf_counter()
        command = [*TRAINMARK, "import", path, f"--out={out}", "--format=json"]
        child = subprocess.Popen(command, stdout=report, stderr=subprocess.DEVNULL)
        usage = os.wait4(child.pid, 0)[2]
        seconds = time.perf_counter() - start
        report.seek(0)
        [case] = json.load(report)["cases"]
    assert case["rates"] == [1000], case["reason"]
    return seconds, usage.ru_maxrss * 1024 / 10**6


if __name__ == "__main__":
    met = []
    for name, pieces in LOGS.items():
        with tempfile.TemporaryDirectory() as scratch:
            paths = {size: Path(scratch, f"{size}.log") for size in (BYTES // 4, BYTES)}
            for size, path in paths.items():
                generate(path, pieces(), size)
            pairs = paired_rounds(*(functools.partial(imported, path) for path in paths.values()), ROUNDS)
        print(name)
        met.append(show("  time", [large[0] for _, large in pairs], "s", at_most=60))
        met.append(show("  memory", [large[1] for _, large in pairs], "MB", at_most=200))
        show("  time over that for a quarter", [large[0] / small[0] for small, large in pairs], "times")
    sys.exit(not all(met))
