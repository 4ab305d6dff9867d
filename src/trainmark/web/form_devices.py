"""Finds the kinds of device that the form can offer."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass

from trainmark.errors import TaskBugError, UserError
from trainmark.launch.agents.inventory import Inventory
from trainmark.launch.agents.pool import temporary_agent_pool
from trainmark.launch.cluster import find_cluster
from trainmark.plan.options.plan import Plan
from trainmark.system.device import as_drivers_show, choose_device
from trainmark.web.background import BackgroundAnswers
from trainmark.worker.protocol import ACCELERATORS


@dataclass(frozen=True)
class Found:
    """What the first host has."""

    kinds: tuple[str, ...]
    automatic: str | None = None  # the kind that a run takes by default
    error: str = ""  # why the host could not be asked


def _probe(plan: Plan) -> Found:
    try:
        cluster = find_cluster(plan)
        with temporary_agent_pool(dataclasses.replace(cluster, hosts=cluster.hosts[:1])) as pool:
            inventory = Inventory(pool)
        first = inventory.platforms[inventory.first]
    except (UserError, TaskBugError, OSError) as error:
        return Found(("cpu", *ACCELERATORS), error=str(error).partition("\n")[0])
    # Another stack may be able to use a card that only the drivers show to this one.
    backends = [as_drivers_show(platform).software.backends for platform in inventory.usable.values()]
    present = {kind for found in backends for kind, backend in found.items() if backend.devices}
    kinds = ("cpu", *(kind for kind in ACCELERATORS if kind in present))
    with contextlib.suppress(UserError):
        return Found(kinds, choose_device("auto", first))
    return Found(kinds)


class Devices:
    """The devices of the first host on which the form's runs would start. It is asked once, on demand."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._answers = plan, BackgroundAnswers[Found](wait_seconds=0)
        self.found: Found | None = None

    def look(self) -> None:
        """Start to look, or take the answer if it has come."""
        self.found = self._answers.get(None, lambda: _probe(self._plan), lambda found: math.inf)

    @property
    def are_known(self) -> bool:
        return bool(self.found and not self.found.error)

    @property
    def kinds(self) -> tuple[str, ...]:
        return self.found.kinds if self.found else ("cpu",)

    @property
    def automatic(self) -> str | None:
        return self.found.automatic if self.found else None

    @property
    def note(self) -> str:
        """Why the kinds may not be those that exist, or an empty string."""
        if not self.found:
            return "Accelerators are looked for when no run is under way."
        return self.found.error and f"Every kind is listed, as the host's are not known. {self.found.error}"
