"""Takes a run folder from wherever it stands to its end."""

import contextlib
import dataclasses

from trainmark.errors import UserError
from trainmark.launch import planning
from trainmark.launch.rounds import Progress, Rounds
from trainmark.launch.signals import Stop, StoppedError
from trainmark.launch.workshop import Workshop
from trainmark.plan.cases import GENERATED
from trainmark.plan.placement import make_node
from trainmark.store.folder import RunFolder
from trainmark.store.legs import OpenLeg


def _work(folder: RunFolder, workshop: Workshop, leg: OpenLeg, progress: Progress) -> None:
    run = folder.read()
    manifest, setup = run.manifest, run.manifest.setup
    if setup and not Rounds(run, setup).cases_left:
        return
    progress.say("Looking at the machine")
    platform = workshop.probe()
    if setup:
        sources = dict(planning.check_resumable(setup, workshop, platform))
    else:
        setup = planning.make_setup(manifest.plan, manifest.suite, workshop, platform)
        sources = dict(setup.sources)
    rounds = Rounds(run, setup)
    if any(case.definition.generates and case.axes.data == GENERATED for case in rounds.cases_left):
        progress.say("Making images, unless they are cached")
        sources[GENERATED] = workshop.generate(setup.size, platform.host.usable_cores)
    if manifest.setup is None:
        folder.write_manifest(dataclasses.replace(manifest, setup=setup))
    leg.update(dataclasses.replace(leg.record, environment=platform.host.environment))
    progress.say(
        f"{len(rounds.cases_left)} trials at size {setup.size} on {setup.device_model} ({setup.device}), "
        f"saved in {folder.path}"
    )
    nodes = [make_node(platform.host.name, platform, setup.device)]
    rounds.run(workshop, nodes, sources, leg.record.number, progress)


def continue_run(folder: RunFolder, stop: Stop, progress: Progress) -> None:
    """Raises StoppedError if it ends early; every trial that finished is then on disk."""
    try:
        leg = OpenLeg(folder.path)
    except OSError as error:
        raise UserError(f"{folder.path} cannot be written: {error.strerror}. Make it writable.") from error

    def tick() -> None:
        leg.beat()
        stop.check()

    with contextlib.closing(leg), contextlib.closing(Workshop(folder.path, tick)) as workshop:
        try:
            _work(folder, workshop, leg, progress)
        except OSError as error:
            raise StoppedError(f"Stopped, as the run folder cannot be written: {error}") from error
