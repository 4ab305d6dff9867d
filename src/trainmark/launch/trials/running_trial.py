"""One trial: from a case to a worker group, and from the group's end to a recorded outcome."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from trainmark.launch.agents.inventory import Inventory
from trainmark.launch.agents.rendezvous import make_worker_group
from trainmark.launch.agents.worker_group import Failure, WorkerGroup
from trainmark.launch.preflight.scratch import trial_folder
from trainmark.launch.trials.finishing import TrialRecorder
from trainmark.launch.trials.specs import keeps_weights, make_command, plan_spec
from trainmark.plan import placement, scripts
from trainmark.plan.cases import Case
from trainmark.plan.options.frameworks import TORCH
from trainmark.plan.options.plan import Plan
from trainmark.plan.placement import Node
from trainmark.store.layout import LOGS
from trainmark.store.records import Setup, TrialOutcome
from trainmark.store.trials import TrialFolder
from trainmark.system.mig import why_nccl_refuses
from trainmark.system.network import NoNetworkError
from trainmark.worker.protocol import Offer, RankPlacement, Spec
from trainmark.worker.status import Origin, Status

# A shorter suspension changes the rate by less than this share, and is not worth repeating a long soak for.
_MAX_SUSPENDED_SHARE = 0.01


class RunningTrial:
    """One round of one case. Call `start`, then `drive` its `group` if it has one, then `finish`."""

    def __init__(
        self,
        case: Case,
        round_number: int,
        setup: Setup,
        plan: Plan,
        inventory: Inventory,
        is_preflight: bool = False,
    ) -> None:
        """Prepare the trial.

        A preflight trial only tests whether a step fits. It is kept among the logs, and its round number is
        the batch or the attempt that it tests.
        """
        self.case, self._round, self._is_preflight = case, round_number, is_preflight
        self._setup, self._plan, self._inventory = setup, plan, inventory
        self._device, self._stack = setup.device, inventory.pool.cluster.home(case.axes)
        self._folder = TrialFolder(inventory.pool.folder / (LOGS if is_preflight else ""), case, round_number)
        # With --each-host a full disk is a fault of that host, and the run goes on.
        self._recorder = TrialRecorder(
            self._folder, case, self._device, self._stack, stops_on_full_disk=not plan.each_host
        )
        self._refusal: Failure | None = None
        self.group: WorkerGroup | None = None
        self.placements: Sequence[RankPlacement] = ()
        self.companions: Sequence[RunningTrial] = ()  # the trials with which it took turns

    @property
    def offers(self) -> list[Offer]:
        """What each process said when it had warmed up, if the trial was asked to take turns."""
        return self.group.offers if self.group else []

    @property
    def spoiling_seconds(self) -> float:
        """The time for which the trial was suspended, or zero if that was too short to matter."""
        if not self.group:
            return 0.0
        has_window = not (self._plan.tests_accuracy or self.case.origin == Origin.COMMAND)
        timed_seconds = self._setup.timing.window_seconds if has_window else self.group.seconds
        seconds = self.group.suspended_seconds
        return seconds if seconds > _MAX_SUSPENDED_SHARE * timed_seconds else 0.0

    def device_memory_bytes(self, placement: RankPlacement) -> int | None:
        """Return the memory of the accelerator on which one of its processes runs."""
        backend = self._inventory.platforms[self._stack, placement.host].software.backends[self._device]
        return backend.devices[placement.device_index].memory_bytes

    @property
    def _survives_long_freeze(self) -> bool:
        """NCCL, Horovod, JAX and TensorFlow watch the other ranks, and take a long stop for a failure."""
        case = self.case
        is_gloo = self._device == "cpu" and case.axes.framework == TORCH
        return (case.axes.ranks == 1 or is_gloo) and not case.strategy.definition.startswith("horovod")

    @property
    def can_wait_out_a_window(self) -> bool:
        """Whether it can wait for another's whole window, and show in neither its rate nor its telemetry."""
        return self._device == "cpu" and self._survives_long_freeze

    def prepare_for_long_wait(self) -> None:
        """Freeze the processes, if that is safe, while others build or check, which can take an hour."""
        if self.group:
            self.group.set_freezing(self._survives_long_freeze)

    def note_whole_window(self, reason: str | None) -> None:
        """Record why the trial did not take turns with the cases that it is compared with."""
        self._recorder.whole_window_reason = reason

    def note_suspensions(self, seconds: Sequence[float]) -> None:
        """Record the suspensions that spoilt the earlier tries of this round."""
        self._recorder.suspensions = list(seconds)

    def start(self, nodes: Sequence[Node], network: Path | Failure | None) -> None:
        """Place the ranks and create the worker group. `group` stays None if the case cannot run."""
        case, folder = self.case, self._folder
        nodes = placement.nodes_for(case, nodes)
        self.placements = placements = placement.place(case.processes, case.widest, nodes, self._device)
        used = {rank.host for rank in placements}
        self._recorder.usable_cores = {node.name: node.cores for node in nodes if node.name in used}
        spec_on = functools.partial(self._spec, placements, network)
        folder.begin(spec_on(nodes[0].name))
        self._refusal = self._why_not(nodes, placements, network)
        if not self._refusal:
            try:
                self.group = make_worker_group(
                    self._inventory, self._stack, "trial", placements, spec_on, folder.log, folder.add_event
                )
            except NoNetworkError as error:
                self._refusal = Failure(Status.FAILED, str(error))

    def _spec(self, placements: Sequence[RankPlacement], network: Path | Failure | None, host: str) -> Spec:
        case, plan, place = self.case, self._plan, (self._stack, host)
        data = self._inventory.sources[place].get(case.source) if case.source else None
        shares_memory = self._is_preflight and self._device == "cpu"
        command = make_command(case, plan, placements, self._device, self._inventory.platforms.get(place))
        return dataclasses.replace(
            plan_spec(case, self._round, self._setup, plan, data),
            command=command and scripts.with_script_fields(command, case, plan),
            network=str(network) if isinstance(network, Path) else None,
            keeps=str(self._folder.model) if keeps_weights(case, self._round, plan) else None,
            profile=str(self._folder.trace) if plan.profile and self._round == 1 else None,
            scratch=trial_folder(self._inventory.pool, case, self._round, plan, placements),
            memory_sharers=sum(rank.host == host for rank in placements) if shares_memory else None,
        )

    def _why_not(
        self, nodes: Sequence[Node], placements: Sequence[RankPlacement], network: Path | Failure | None
    ) -> Failure | None:
        case, inventory, stack, framework = self.case, self._inventory, self._stack, self.case.axes.framework
        if case.unsupported:
            return Failure(Status.UNSUPPORTED, case.unsupported)
        if isinstance(network, Failure) and framework != TORCH:
            return network
        if why := placement.why_not(case.processes, nodes, self._device):
            hint = "; --link-rate keeps all ranks on one host" if case.link_bits_per_second else ""
            return Failure(Status.UNSUPPORTED, why + hint)
        if why := next(
            filter(None, (inventory.unusable.get((stack, rank.host)) for rank in placements)), None
        ):
            return Failure(Status.FAILED, why)
        if why := framework and inventory.why_no_framework(
            (stack, placements[0].host), framework, self._device
        ):
            return Failure(Status.UNSUPPORTED, why)
        if self._device == "cuda" and case.axes.ranks > 1 and case.origin != Origin.COMMAND:
            platforms = {rank.host: inventory.platforms[stack, rank.host] for rank in placements}
            if why := why_nccl_refuses(placements, platforms):
                return Failure(Status.UNSUPPORTED, why)
        return None

    def _discount_companions(self, group: WorkerGroup) -> None:
        """Take the processes of the trials with which it took turns out of each device's count."""
        ours = collections.Counter(
            (rank.host, offer.device)
            for trial in self.companions
            for rank, offer in zip(trial.placements, trial.offers, strict=True)
        )
        for host, load in group.loads.items():
            devices = load.telemetry.devices if load.telemetry else {}
            for name, device in devices.items():
                if device.processes:
                    processes = max(1, device.processes - ours[host, name])
                    devices[name] = dataclasses.replace(device, processes=processes)

    def finish(self, leg: int) -> tuple[TrialOutcome, float | None]:
        """Judge and record the trial. Return its outcome, and its rate if it is ok."""
        if self.group:
            self._discount_companions(self.group)
        if self.group and not self._is_preflight and self.spoiling_seconds:
            tries = len(self._recorder.suspensions) + 1
            self._refusal = Failure(
                Status.FAILED,
                f"it was suspended in each of {tries} tries, the last time for "
                f"{self.spoiling_seconds:.0f} s; ask for a job that is not preempted",
            )
        return self._recorder.finish(self.group, leg, self._refusal)
