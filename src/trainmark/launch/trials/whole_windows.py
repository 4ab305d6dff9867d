"""Decides when the cases of a comparison cannot take turns, and are timed in whole windows."""

import collections
from collections.abc import Sequence

from trainmark.launch.agents.inventory import Inventory
from trainmark.launch.trials.running_trial import RunningTrial
from trainmark.plan.cases import Case
from trainmark.plan.llm.layouts import estimated_bytes
from trainmark.plan.options.plan import Plan

MAX_CASES = 16
# An agent has two pipes for each process, and `select` takes only the first 1,024 descriptors.
_MAX_PROCESSES_PER_HOST = 384
# The rest is for the instrumented step and the calibration, which follow the window.
_MAX_MEMORY_SHARE = 0.7
_CONTEXT_BYTES = 2**30  # that a process takes on an accelerator, outside its framework's allocator
_REFUSALS_TO_GIVE_UP = 2

_Memory = tuple[str, str | None]  # a host, and one of its devices or None for its main memory


class SharedMemory:
    """The shares of each host's and each device's memory that the waiting trials hold."""

    def __init__(self) -> None:
        self._shares: dict[_Memory, list[float]] = collections.defaultdict(list)
        self._host_bytes: dict[str, int] = {}  # that were free for the first trial
        self._is_unknown = False

    def add(self, trial: RunningTrial) -> None:
        """Count the memory of a trial that has warmed up."""
        shares: dict[_Memory, float] = collections.defaultdict(float)
        for placement, offer in zip(trial.placements, trial.offers, strict=True):
            host = placement.host
            shares[host, None] += offer.host_bytes / self._host_bytes.setdefault(host, offer.host_room_bytes)
            if offer.device == "cpu":
                continue
            if offer.device_bytes is None or not (capacity := trial.device_memory_bytes(placement)):
                self._is_unknown = True
            else:
                shares[host, offer.device] += (offer.device_bytes + _CONTEXT_BYTES) / capacity
        for memory, share in shares.items():
            self._shares[memory].append(share)

    def _why_not(self, newcomers: int) -> str | None:
        if self._is_unknown:
            return "the device does not say how much of its memory a case holds"
        for (_, device), shares in self._shares.items():
            if sum(shares) + newcomers * max(shares) > _MAX_MEMORY_SHARE:
                return f"the cases do not fit in the {'device' if device else 'host'}'s memory together"
        return None

    def why_too_full(self) -> str | None:
        """Return the reason that the trials so far may not stay together, if there is one."""
        return self._why_not(0)

    def why_no_room_for_another(self) -> str | None:
        """Return the reason that one more trial, as large as the largest, would not fit, if there is one."""
        return self._why_not(1)


class WholeWindows:
    """Knows, before a round starts, why a comparison needs whole windows."""

    def __init__(self, plan: Plan, inventory: Inventory, device: str) -> None:
        self._plan, self._inventory, self._device = plan, inventory, device
        self._refusals: dict[str, list[str]] = collections.defaultdict(list)  # in a row, by workload

    def _estimates_exceed_device(self, cases: Sequence[Case]) -> bool:
        """Return whether large language models are known not to fit together, without building them."""
        needed = sum(estimated_bytes(case) or 0 for case in cases if not case.unsupported)
        if not needed or self._device == "cpu":
            return False
        stack = self._inventory.pool.cluster.home(cases[0].axes)
        nodes = self._inventory.nodes(stack, self._device, self._plan.ranks_per_node)
        return any(node.memory_bytes and needed > _MAX_MEMORY_SHARE * node.memory_bytes for node in nodes)

    def reason(self, block: Sequence[Sequence[Case]]) -> str | None:
        """Return why the cases of this round cannot take turns, or None if they may try."""
        plan, cluster, cases = self._plan, self._inventory.pool.cluster, [together[0] for together in block]
        agents = [agent for agent in self._inventory.pool.agents.values() if agent.ready]
        hosts = 1 if plan.each_host else len(cluster.names)
        refusals = self._refusals[cases[0].compared_as]
        reasons = {
            "--no-interleave was given": plan.no_interleave,
            "a script cannot take turns": any(case.definition.is_script for case in cases),
            "an external command cannot take turns": cases[0].definition.program,
            "a soak must load the hardware without a break": plan.soak,
            "a run to an accuracy is timed between its tests": plan.tests_accuracy,
            "with --cold, storage would read ahead while a case waits": any(case.axes.cold for case in cases),
            "the run was begun by an earlier release": not all(agent.takes_turns for agent in agents),
            "no other case of its round was left to run": len(cases) == 1,
            f"more than {MAX_CASES} cases are compared": len(cases) > MAX_CASES,
            "the cases have too many processes for one host": (
                sum(case.processes for case in cases) > _MAX_PROCESSES_PER_HOST * hosts
            ),
            "the cases do not fit in the device's memory together": self._estimates_exceed_device(cases),
            "--rendezvous gives one port, and each case needs its own": (
                hosts > 1 and ":" in (cluster.rendezvous or "")
            ),
        }
        known = next((reason for reason, applies in reasons.items() if applies), None)
        return known or (refusals[-1] if len(refusals) >= _REFUSALS_TO_GIVE_UP else None)

    def note(self, case: Case, refusal: str | None, is_final: bool = False) -> None:
        """Note whether a round was interleaved. One refusal may be a busy moment, so it takes a second."""
        refusals = self._refusals[case.compared_as]
        if refusal:
            refusals += [refusal] * (_REFUSALS_TO_GIVE_UP if is_final else 1)
        else:
            refusals.clear()
