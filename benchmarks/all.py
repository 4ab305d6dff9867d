"""Runs every benchmark, even after one has missed its target."""

import subprocess
import sys
from pathlib import Path

NAMES = [
    "loop_overhead",
    "start_up",
    "quick_suite",
    "synthetic",
    "script",
    "tuning",
    "telemetry",
    "suite_share",
    "strategies",
    "large_sets",
    "input_pipelines",
    "translation",
    "accuracy",
    "checkpoint",
    "large_report",
    "many_ranks_report",
    "fabric",
    "many_runs",
    "many_agents",
    "large_log",
    "log_formats",
    "selftest",
]

if __name__ == "__main__":
    missed = []
    for name in NAMES:
        print(f"\n== {name}", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=False).returncode:
            missed.append(name)
    sys.exit(f"\nMissed a target, or failed: {', '.join(missed)}" if missed else 0)
