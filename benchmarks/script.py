"""The rate of `run --script` against the rate that the script prints when it runs alone."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from paired import paired_rounds, report_of, show

SCRIPT = Path(__file__).parent.parent / "examples" / "train.py"
ARGUMENTS = ["--accumulate", "2", "--log-every", "50"]
WARMUP_SECONDS = 0.5  # as at the size `small`

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--seconds", type=float, default=3.0)
options = parser.parse_args()
os.environ["OMP_NUM_THREADS"] = "1"


def own_rate():
    """The script's steps a second over as long a window. Each of its lines covers equally many steps."""
    rates, start = [], None
    with subprocess.Popen(
        [sys.executable, "-u", SCRIPT, *ARGUMENTS], stdout=subprocess.PIPE, text=True
    ) as script:
        for line in script.stdout:
            start = start or time.monotonic()
            if (seconds := time.monotonic() - start) > WARMUP_SECONDS:
                rates.append(float(re.search(r"(\S+) steps/s", line)[1]))
            if seconds > WARMUP_SECONDS + options.seconds:
                script.kill()
                break
    return statistics.harmonic_mean(rates)


def measured_rate():
    script = " ".join([f"'{SCRIPT}'", *ARGUMENTS])
    timing = ["--size", "small", "--seconds", options.seconds, "--rounds", 1, "--copies", 1]
    return report_of("--script", script, *timing)["cases"][0]["rate"]["value"]


pairs = paired_rounds(own_rate, measured_rate, options.rounds)
show("the script alone", [own for own, _ in pairs], "steps/s")
ratios = [measured / own for own, measured in pairs]
slow_enough = show("--script over the script alone", ratios, "times", at_most=1.03)
fast_enough = show("--script over the script alone", ratios, "times", at_least=0.97)
sys.exit(0 if slow_enough and fast_enough else 1)
