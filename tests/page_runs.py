"""Generated runs whose pages must tell a story: a busy machine, a comparison, and a fleet with bad hosts."""

import dataclasses
import itertools

from runs import platform, write_run

from trainmark.store.records import Checks, Link
from trainmark.worker.facts import Gpu
from trainmark.worker.protocol import Load

WORKLOADS = ["wlm", "vae", "reso", "lenet", "translator", "resnet50"]


def write_suite(folder, workloads=WORKLOADS):
    path = folder / "suite.toml"
    path.write_text("[workloads]\n" + "".join(f"{name} = 1\n" for name in workloads))
    return str(path)


def busy_run(path, **options):
    """Other processes disturb `wlm` and `vae`."""

    def loads(case):
        return {"n1": Load(0.5 if case.workload in ("wlm", "vae") else 0.0)}

    return write_run(path, lambda case, n: 100, loads=loads, **{"rounds": 1, **options})


def compared_run(path):
    """A batch of 8 is 4 times as fast in `wlm`. In `vae` the rounds' ratios are 0.9, 1.1 or 1.3."""

    def rate(case, n):
        if case.axes.batch == 4:
            return 100 + 10 * n
        return (100 + 10 * n) * (4 if case.workload == "wlm" else 0.9 + 0.2 * (n % 3))

    return write_run(path, rate, workloads="wlm,vae", batch="4,8", rounds=6)


def _machine(**changes):
    cards = [Gpu("Card", f"GPU-{n}", power_limit_watts=700.0, ecc_errors=0) for n in range(4)]
    cards[1:3] = [dataclasses.replace(card, **changes) for card in cards[1:3]]
    return platform(gpus=4, cards=cards)


def bad_fleet(path, hosts=6, is_checked=True, **options):
    """On n2, device 1 runs at 69%, and it and device 2 have ECC errors and a low power limit. n5 fails."""
    names = [f"n{n}" for n in range(1, hosts + 1)]

    def outcome(case, n):
        if case.axes.host == "n5":
            return "failed"
        return [69.0 if (case.axes.host, copy) == ("n2", 1) else 100.0 for copy in range(case.processes)]

    machines = {None: _machine(), "n2": _machine(power_limit_watts=400.0, ecc_errors=12)}
    options = {"workloads": ",".join(WORKLOADS), "hosts": ",".join(names), "rounds": 3, **options}
    folder = write_run(path, outcome, machines, each_host=True, **options)
    if is_checked:
        folder.add(1, Checks([], [Link(list(pair), 1e9) for pair in itertools.pairwise(names)]))
    return folder
