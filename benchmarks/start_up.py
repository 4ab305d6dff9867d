"""How long help takes, and how long a trial after the first takes to start."""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

from paired import TRAINMARK, paired_rounds, quietly, show

ROUNDS = 21


def seconds(*command):
    start = time.perf_counter()
    quietly(*command)
    return time.perf_counter() - start


def trial_starts(*options):
    """Return the seconds from each trial's result to the next one's first step, less building its model."""
    with tempfile.TemporaryDirectory() as folder:
        quietly(*TRAINMARK, "run", *options, "--steps", "2", "--rounds", str(ROUNDS + 1), "--out", folder)
        logs = sorted(Path(folder).glob("trials/*/*/rank0.jsonl"))
        trials = [[json.loads(line) for line in log.read_text().splitlines()] for log in logs]
    gaps = []
    for before, events in itertools.pairwise(trials):
        stepping = next(event for event in events if event.get("phase") == "verifying")
        result = next(event for event in events if event["event"] == "result")
        ended = next(event for event in before if event["event"] == "result")
        gaps.append(stepping["time"] - ended["time"] - result["value"]["build_seconds"])
    return gaps


if __name__ == "__main__":
    program = Path(sys.executable).with_name("trainmark")
    pairs = paired_rounds(
        lambda: seconds(sys.executable, "-c", ""), lambda: seconds(program, "--help"), ROUNDS
    )
    show("--help over an empty interpreter", [second / first for first, second in pairs], "times")
    met = [
        show("trainmark --help", [second for _, second in pairs], "s", at_most=0.2),
        show("start of a trial", trial_starts("wlm"), "s", at_most=0.5),
        show("start of a trial of two ranks", trial_starts("wlm", "--ranks", "2"), "s", at_most=0.5),
    ]
    sys.exit(not all(met))
