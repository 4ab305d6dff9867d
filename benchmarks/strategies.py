"""`priority` against DDP at its best bucket size, on slow links and on unshaped ones.

    python benchmarks/strategies.py [PART...]

The parts are vgg, rows, unshaped and four-ranks. The last needs root and `make install-cluster`.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from paired import TRAINMARK, quietly

from trainmark.analysis.stats import median

TESTBED = Path(__file__).absolute().parent.parent / "tests" / "cluster" / "testbed"
SENDING_OVER_COMPUTING = 1.4  # at the rate that the target of vgg_cifar is for
PAYLOAD_SHARE = 0.955  # of a link's bits, after the headers of TCP, IP and Ethernet
BUCKETS = ["ddp:0.25", "ddp:1", "ddp:4", "ddp"]
WITH_ROWS = ["priority-dense", "priority"]


def run(workload, strategies, *options, ranks=2, prefix=()):
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--ranks={ranks}", "--size=small", f"--strategy={','.join(strategies)}", *options]
        return json.loads(
            quietly(*prefix, *TRAINMARK, "run", workload, *options, f"--out={folder}/run", "--format=json")
        )


def best_ddp(workload, link):
    """Choose the bucket size in a run of its own, so that luck there does not enter the comparison."""
    cases = run(workload, BUCKETS, f"--link-rate={link}", "--rounds=3", "--seconds=2")["cases"]
    rates = {case["axes"]["strategy"]: round(case["rate"]["value"], 1) for case in cases}
    print(f"\n{workload} at {link}: {rates}", flush=True)
    return max(rates, key=rates.get)


def compare(workload, link, strategies, *options, ranks=2, prefix=()):
    """Print each strategy's paired ratio to the first, and return the ratios by name."""
    shaping = [] if prefix else [f"--link-rate={link}"]
    report = run(workload, strategies, *shaping, *options, ranks=ranks, prefix=prefix)
    print(f"\n{workload} at {link}")
    baseline, ratios = report["cases"][0], {}
    for case in report["cases"]:
        name, sent = case["axes"]["strategy"], case["communication"]
        ratio = ratios[name] = median([a / b for a, b in zip(case["rates"], baseline["rates"], strict=True)])
        sending = sent["sending_seconds"]["value"] / sent["compute_seconds"]["value"]
        print(
            f"  {name}: {ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f}) times {strategies[0]} "
            f"in {len(case['rates'])} rounds; {sent['bytes_per_step'] / 2**20:.2f} MB a step; "
            f"sending over computing {sending:.2f}; {sent['share_of_bound']['value']:.0%} of the ideal rate; "
            f"{'interleaved' if not case['rounds'][0]['whole_window_reason'] else 'whole windows'}",
            flush=True,
        )
    return ratios


def vgg():
    sent = run("vgg_cifar", ["ddp"], "--rounds=7", "--seconds=3")["cases"][0]["communication"]
    seconds = SENDING_OVER_COMPUTING * sent["compute_seconds"]["value"]
    megabits = 10 * round(8e-7 * sent["bytes_per_step"] / PAYLOAD_SHARE / seconds)
    ddp = best_ddp("vgg_cifar", f"{megabits}mbit")
    found = compare(
        "vgg_cifar", f"{megabits}mbit", [ddp, "layerwise", "priority"], "--rounds=12", "--seconds=5"
    )
    compare("vgg_cifar", f"{2 * megabits}mbit", [ddp, "priority"], "--rounds=9", "--seconds=4")
    ratio = found["priority"]
    yield "vgg_cifar: 1.18, with an interval above 1.10", ratio.value >= 1.18 and ratio.low > 1.10


def rows():
    strategies = [best_ddp("seq2seq", "200mbit"), *WITH_ROWS]
    ratio = compare("seq2seq", "200mbit", strategies, "--rounds=9", "--seconds=4")["priority"]
    for workload in ("recom", "translator"):
        compare(workload, "200mbit", ["ddp:1", *WITH_ROWS], "--rounds=6", "--seconds=3")
    yield "seq2seq: 1.38, with an interval above 1.25", ratio.value >= 1.38 and ratio.low > 1.25


def unshaped():
    for workload in ("vgg_cifar", "seq2seq"):
        found = compare(workload, "none", ["ddp", "ddp:1", "priority"], "--rounds=12", "--seconds=5")
        yield f"{workload} unshaped: 0.99", found["priority"].value >= 0.99 * max(1, found["ddp:1"].value)
    for workload in ("recom", "translator"):
        compare(workload, "none", ["ddp", "priority"], "--rounds=6", "--seconds=4")


@contextlib.contextmanager
def four_hosts(link):
    """Start the test bed with shaped links, and yield the prefix of a command that runs on its head node."""
    with tempfile.TemporaryDirectory(prefix="trainmark-testbed-", dir="/tmp") as folder:
        testbed, hosts = ["env", f"CLUSTER_DIR={folder}", TESTBED], [f"n{number}" for number in range(1, 5)]
        try:
            for step in (["up", "4"], ["ssh"], *(["shape", host, link] for host in hosts)):
                subprocess.run([*testbed, *step], check=True, stdout=subprocess.DEVNULL)
            # Each host sees all of the machine's cores, and their threads would spin against each other.
            yield [*testbed, "on", "head", "env", "OMP_NUM_THREADS=1"]
        finally:
            subprocess.run([*testbed, "down"], check=True)


def four_ranks():
    """The ranks share the machine's cores, so the link is slow enough to stay the limit."""
    if os.getuid():
        yield "four ranks, which need root", False
        return
    with four_hosts("100mbit") as prefix:
        options = ["--hosts=n[1-4]", "--rounds=6", "--steps=8"]
        compare("seq2seq", "100mbit on four hosts", ["ddp:1", *WITH_ROWS], *options, ranks=4, prefix=prefix)


if __name__ == "__main__":
    parts = {"vgg": vgg, "rows": rows, "unshaped": unshaped, "four-ranks": four_ranks}
    targets = dict(target for name in sys.argv[1:] or parts for target in parts[name]())
    print("", *(f"{name}: {'met' if met else 'MISSED'}" for name, met in targets.items()), sep="\n")
    sys.exit(not all(targets.values()))
