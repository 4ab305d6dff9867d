"""Batch schedulers: one module each, behind `base.Scheduler`."""

import os
import shutil

from trainmark.errors import UserError
from trainmark.schedulers import oar, pbs, slurm
from trainmark.schedulers.base import Allocation, Scheduler

# Slurm comes before PBS, since it can install a `qsub` of its own.
SCHEDULERS: dict[str, Scheduler] = {"slurm": slurm, "oar": oar, "pbs": pbs}


def find_scheduler() -> str:
    for name, scheduler in SCHEDULERS.items():
        if shutil.which(scheduler.PROGRAM):
            return name
    raise UserError(
        "None of sbatch, oarsub and qsub is on the PATH. Submit from a login node, or give --scheduler."
    )


def find_allocation() -> Allocation | None:
    return next((found for one in SCHEDULERS.values() if (found := one.allocation(os.environ))), None)
