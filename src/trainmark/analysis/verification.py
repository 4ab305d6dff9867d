"""Judges a trial by its evidence. A rate counts only if every check holds."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trainmark.analysis import llm_checks, param_evidence, script_checks
from trainmark.analysis.metrics.communication import tables_by_rows
from trainmark.plan.cases import Case
from trainmark.plan.options.frameworks import TORCH
from trainmark.worker import collective_sizes
from trainmark.worker.collective_sizes import SizeRule
from trainmark.worker.host.link_shaping import burst_bytes
from trainmark.worker.llm.architecture import Architecture
from trainmark.worker.protocol import (
    COMPILED_OPTIMIZER,
    COMPILED_STEP,
    FP8,
    FlopCounts,
    Maximised,
    Measurement,
    PartEvidence,
    WorldDigest,
)

MIN_PRECISION_SHARE = 0.9
MIN_DEVICE_SHARE = 0.99
MAX_SKIPPED_UPDATES = 0.1
MIN_REACHED_SHARE = 0.5
MAX_RISING_SHARE, MAX_ITEM_GROWTH = 0.9, 2.0
MAX_UNREADABLE_IMAGES = 0.01
MIN_COUNTED_SHARE = 0.9
MAX_OVER_SHAPED_RATE = 1.25  # a link that has been idle lets a burst through
_MIN_GRADIENT_SHARE = 0.01  # for a strategy whose traffic cannot be seen

Measurements = Sequence[Measurement]


@dataclass(frozen=True)
class Check:
    """The result of one verification check, with the facts that it is based on."""

    result: str  # "passed", "failed" or "not applicable"
    reason: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)


def _judge(failures: Sequence[str], **facts: Any) -> Check:
    return Check("failed", failures[0], facts) if failures else Check("passed", None, facts)


def _share(flops: dict[str, int], key: str) -> float:
    wanted = ("fp32", "tf32") if key == "default" else (key,)  # the framework's own choice between the two
    return sum(flops.get(name, 0) for name in wanted) / sum(flops.values()) if flops else 0.0


def _largest_other(flops: dict[str, int], key: str) -> str:
    return max((name for name in flops if name != key), key=flops.__getitem__)


def _fp8_layers(model: Architecture, measurements: Measurements) -> Check:
    """Check fp8 over all ranks together, since the ranks of a pipeline have different shares of it."""
    steps = llm_checks.whole_steps(measurements)
    return _judge(
        [failure for step in steps for failure in llm_checks.wrong_fp8(model, step, MIN_PRECISION_SHARE)],
        asked=FP8,
        share=_share(steps[-1].by_precision, FP8),
        flops=steps[-1].by_precision,
        flags=steps[-1].flags,
        emulated=any(measurement.emulated for measurement in measurements),
    )


def _precision(case: Case, measurements: Measurements) -> Check:
    asked = case.axes.precision
    if asked == FP8 and case.architecture:
        return _fp8_layers(case.architecture, measurements)
    worst = min(
        (step for measurement in measurements for step in measurement.arithmetic),
        key=lambda counts: _share(counts.by_precision, asked),
    )
    share, failures = _share(worst.by_precision, asked), []
    if not worst.by_precision:
        failures.append("no matrix, convolution, recurrent or attention arithmetic was seen in a step")
    elif share < MIN_PRECISION_SHARE:
        other = _largest_other(worst.by_precision, asked)
        failures.append(
            f"the precision asked for was {asked}, but only {share:.0%} of the arithmetic ran in it; "
            f"{_share(worst.by_precision, other):.0%} ran in {other}"
        )
    emulated = any(measurement.emulated for measurement in measurements)
    return _judge(
        failures, asked=asked, share=share, flops=worst.by_precision, flags=worst.flags, emulated=emulated
    )


def _device(measurements: Measurements) -> Check:
    steps = [
        (step.by_device, measurement.member.device)
        for measurement in measurements
        for step in measurement.arithmetic
    ]
    flops, device = min(steps, key=lambda step: _share(*step))
    share, failures = _share(flops, device), []
    if not flops:
        failures.append("no arithmetic was seen on the device")
    elif share < MIN_DEVICE_SHARE:
        failures.append(
            f"{1 - share:.0%} of the arithmetic ran on the device {_largest_other(flops, device)}, "
            f"not {device}"
        )
    return _judge(
        failures, share=share, models=sorted({measurement.device_model for measurement in measurements})
    )


def _items_per_flop(counts: FlopCounts) -> float:
    flops = sum(counts.by_precision.values())
    return counts.items / flops if flops else 0.0


def _counted(measurements: Measurements) -> Check:
    """Check that the items which the steps returned stand for work.

    Items may grow from step to step, as with ever longer sequences, but then so does the arithmetic.
    """
    records, failures = [], []
    for measurement in measurements:
        if not (counts := measurement.step_counts):
            continue
        records.append(counts)
        first, last = map(_items_per_flop, (measurement.arithmetic[0], measurement.arithmetic[-1]))
        if counts.idle:
            failures.append(
                f"{counts.idle} of {counts.inspected} inspected steps counted items, but did no matrix "
                "arithmetic and no update; step() must return only the items that it has worked on"
            )
        elif counts.rises >= MAX_RISING_SHARE * (counts.steps - 1) and 0 < MAX_ITEM_GROWTH * first <= last:
            failures.append(
                f"the items of a step keep growing, to {last / first:,.0f} times as many for the same "
                "arithmetic; step() must return its own items, not a running total"
            )
    if not records:
        return Check("not applicable", "the steps were not inspected")
    return _judge(failures, inspected_steps=records[0].inspected)


def _why_untrained(part: PartEvidence) -> str | None:
    """Return what the gradients show to be wrong. Weight decay changes weights without any gradient."""
    if not (gradients := part.gradients):
        return None
    if not gradients.trained:
        return f"every gradient of {part.name} was zero; check its loss and its labels"
    if gradients.reached < MIN_REACHED_SHARE * gradients.trainable and not gradients.declares_unused:
        return (
            f"only {gradients.reached:,} of the {gradients.trainable:,} trainable weights of {part.name} got "
            f"a gradient, and not {''.join(gradients.unreached[:1])}; look for a detach(), freeze the others "
            "with requires_grad_(False), or give the Part has_unused_weights=True"
        )
    return None


def _trained(measurements: Measurements) -> Check:
    failures = []
    for part in (part for measurement in measurements for part in measurement.parts):
        updates = part.timed_updates + part.updates_outside_slices
        if part.non_finite_losses:
            failures.append(
                f"the loss of {part.name} was not finite (NaN or inf) {part.non_finite_losses} times"
            )
        elif not part.weights_finite:
            failures.append(f"the weights of {part.name} ended not finite (NaN or inf)")
        elif not updates:
            failures.append(f"{part.name} was never updated in the timed window")
        elif part.skipped_updates > MAX_SKIPPED_UPDATES * updates:
            failures.append(
                f"the loss scaler skipped {part.skipped_updates} of {updates} timed updates of {part.name}"
            )
        elif not part.weights_changed and part.learning_rate == 0:
            failures.append(
                f"the weights of {part.name} did not change in the timed window, as its schedule had taken "
                "the learning rate to zero; give the schedule more steps than any trial will take"
            )
        elif not part.weights_changed:
            failures.append(f"the weights of {part.name} did not change in the timed window")
        elif why := _why_untrained(part):
            failures.append(why)
    if not all(measurement.parts for measurement in measurements):
        failures.append("there was no part to train")
    parts = [
        {**vars(part), "gradients": part.gradients and vars(part.gradients)} for part in measurements[0].parts
    ]
    return _judge(failures, parts=parts)


def _outputs(measurements: Measurements) -> Check:
    records = [measurement.inference for measurement in measurements if measurement.inference]
    if not (outputs := sum(record.outputs for record in records)):
        return Check("not applicable", "no module that build() set as an attribute returned floating point")
    failures = []
    if broken := sum(record.non_finite_outputs for record in records):
        failures.append(f"{broken} of {outputs} inspected outputs of the model were not finite (NaN or inf)")
    return _judge(failures, inspected_outputs=outputs)


def _inference_checks(case: Case, measurements: Measurements) -> dict[str, Check]:
    """Return the checks of a model that is run and not trained."""
    if not (case.definition.is_inference and case.definition.has_model):
        return {}
    checks = {
        "counted": _counted(measurements),
        "trained": Check("not applicable", "it is inference"),
        "outputs": _outputs(measurements),
    }
    if model := case.architecture:
        needed = model.flops_per_token(case.axes.sequence) // 3  # backward has two products for each one
        counted = llm_checks.flops_per_item(llm_checks.whole_steps(measurements)[-1])
        is_wrong = abs(counted / needed - 1) > llm_checks.FLOPS_TOLERANCE
        checks["model"] = _judge(
            [f"a token got {counted:,.0f} FLOPs, where a forward pass needs {needed:,}"] if is_wrong else [],
            flops_per_token=counted,
            needed_flops_per_token=needed,
        )
    return checks


def _distributed(case: Case, device: str, measurements: Measurements) -> Check:
    members, failures = [measurement.member for measurement in measurements], []
    expected = list(range(case.processes))
    if [member.process for member in members] != expected or {
        measurement.roster for measurement in measurements
    } != {WorldDigest.of(members)}:
        seen = min(measurement.roster.count for measurement in measurements)
        failures.append(
            f"a collective showed {seen} ranks where {case.processes} distinct ones were expected"
        )
    hostnames = {(member.host, member.hostname) for member in members}
    if (found := len({name for _, name in hostnames})) != (asked := len({name for name, _ in hostnames})):
        failures.append(f"a collective showed {found} distinct hosts where {asked} were expected")
    if device != "cpu" and len({(member.host, member.device) for member in members}) < len(members):
        failures.append("two ranks ran on the same device")
    if len({measurement.window.steps for measurement in measurements}) > 1:
        failures.append("the ranks timed different numbers of steps")
    replicas = {tuple(part.checksum for part in measurement.parts) for measurement in measurements}
    are_separate = any(
        measurement.exchange and not measurement.exchange.trains_one_model for measurement in measurements
    )
    equal = (
        len(replicas) == 1 if case.axes.ranks > 1 and case.definition.trains and not are_separate else None
    )
    if equal is False:
        failures.append(
            "the ranks ended with different parameters; is the Part called, rather than its module?"
        )
    return _judge(failures, members=[vars(member) for member in members], parameters_equal=equal)


def _link(shaped_bits_per_second: float, measurements: Measurements) -> Check:
    """Check that the traffic went over the rate-limited link.

    Ranks that found another route would report a throughput that the slow link cannot give.
    """
    exchanges = [measurement.exchange for measurement in measurements if measurement.exchange]
    if not exchanges:
        return _judge(["the shaped link's counters were not read"])
    first, failures = exchanges[0], []
    by_rows = sum(tables_by_rows(first).values())
    min_bytes = _MIN_GRADIENT_SHARE * (first.gradient_bytes - by_rows) if first.trains_one_model else 0.0
    needed = (
        max(sum(exchange.bytes_per_step for exchange in exchanges), min_bytes) * measurements[0].window.steps
    )
    counted = sum(exchange.counted_bytes or 0 for exchange in exchanges)
    measured = 8 * first.link.bytes_per_second
    if not counted or counted < MIN_COUNTED_SHARE * needed:
        failures.append(
            f"the shaped link's counters show {counted:,} bytes where {needed:,.0f} had to be sent; "
            "the ranks found another way to communicate"
        )
    if measured > MAX_OVER_SHAPED_RATE * shaped_bits_per_second:
        failures.append(
            f"an all-reduce ran at {measured / 1e6:,.0f} Mbit/s "
            f"over a link of {shaped_bits_per_second / 1e6:,g}"
        )
    return _judge(failures, counted_bytes=counted, needed_bytes=needed, bits_per_second=measured)


def _link_of_collective(rule: SizeRule, shaped_bits_per_second: float, measurements: Measurements) -> Check:
    """Check that a collective's bytes crossed the rate-limited link, and no faster than it allows."""
    details = [measurement.details for measurement in measurements]
    if not all("counted_bytes" in rank for rank in details):
        return _judge(["the shaped link's counters were not read"])
    counted, failures = sum(rank["counted_bytes"] for rank in details), []
    needed = rule.least_sent_bytes(details[0]["message_bytes"], len(measurements))
    bus_bytes = sum(measurement.window.items for measurement in measurements)
    seconds = max(measurement.window.seconds for measurement in measurements)
    allowed_bytes = MAX_OVER_SHAPED_RATE * shaped_bits_per_second / 8 * seconds
    if counted < MIN_COUNTED_SHARE * needed:
        failures.append(
            f"the shaped link's counters show {counted:,} bytes where {needed:,.0f} had to be sent; "
            "the ranks found another way to communicate"
        )
    if bus_bytes > allowed_bytes + burst_bytes(shaped_bits_per_second):
        failures.append(
            f"the bus bandwidth was {8 * bus_bytes / seconds / 1e6:,.0f} Mbit/s "
            f"over a link of {shaped_bits_per_second / 1e6:,g}"
        )
    return _judge(
        failures, counted_bytes=counted, needed_bytes=needed, bits_per_second=8 * bus_bytes / seconds
    )


def _shaped_link(case: Case, measurements: Measurements) -> Check:
    if not case.link_bits_per_second:
        return Check("not applicable", "no link is shaped")
    if rule := collective_sizes.RULES.get(case.definition.definition):
        return _link_of_collective(rule, case.link_bits_per_second, measurements)
    return _link(case.link_bits_per_second, measurements)


def _compiled(measurements: Measurements) -> Check:
    counts = [measurement.compiled_graphs or (0, 0) for measurement in measurements]
    failures = ["torch.compile compiled nothing; is it switched off?" for before, _ in counts if not before]
    if not measurements[0].training:  # on the way to an accuracy, that is part of the time
        failures += [
            "it compiled again inside the timed window" for before, after in counts if after > before
        ]
    return _judge(failures, graphs=counts[0][1])


def _losses(maximised: Sequence[Maximised]) -> Check:
    failures = [
        f"the losses with the {technique.name} differ from the eager ones"
        for record in maximised
        for technique in record.techniques
        if technique.reason is None and not record.agrees(technique.losses)
    ]
    return _judge(failures, **dataclasses.asdict(maximised[0]))


def _input(case: Case, measurements: Measurements) -> Check:
    skipped = sum(measurement.images_skipped for measurement in measurements)
    tried = skipped + sum(measurement.images_read for measurement in measurements)
    names = sorted({name for measurement in measurements for name in measurement.unreadable})
    failures = []
    if skipped > MAX_UNREADABLE_IMAGES * tried:
        failures.append(f"{skipped} of {tried} images could not be read, such as {''.join(names[:1])}")
    has_items = (measurement.window.items > 0 for measurement in measurements)
    # A replica may have fewer items than ranks to count them.
    is_busy = any(has_items) if case.layout else all(has_items)
    if not (is_busy and all(measurement.window.seconds > 0 for measurement in measurements)):
        failures.append("the timed window processed no items")
    return _judge(failures, images_skipped=skipped, unreadable=names)


def _layout_checks(case: Case, measurements: Measurements) -> dict[str, Check]:
    """Return the checks that only a large language model or a layout of several ranks has."""
    checks: dict[str, Check] = {}
    if not (layout := case.layout):
        return checks
    step, sequence = llm_checks.whole_steps(measurements)[-1], case.axes.sequence
    if model := case.architecture:
        checks["model"] = _judge(
            [*llm_checks.wrong_work(model, sequence, layout.replicas * case.axes.batch, measurements)],
            flops_per_token=llm_checks.flops_per_item(step),
            needed_flops_per_token=model.flops_per_token(sequence),
        )
    if layout.ranks > 1:
        sent, exchange = step.sent_by_parallelism, measurements[0].exchange
        least = _MIN_GRADIENT_SHARE * exchange.gradient_bytes if exchange else 0.0
        least = llm_checks.least_gradient_bytes(model) if model else least
        checks["bytes"] = _judge([*llm_checks.missing_bytes(layout, least, sent)], bytes_by_parallelism=sent)
    return checks


def _params(case: Case, measurements: Measurements) -> dict[str, Check]:
    """Check that the workload read each param of the case. A case that has none has no such check."""
    if not case.axes.params or case.definition.is_script:  # which gets them in its arguments
        return {}
    read = param_evidence.values_read(measurements)
    return {"params": _judge(param_evidence.unread(case, measurements), read=read)}


def _of_script(case: Case, device: str, measurements: Measurements) -> dict[str, Check]:
    """Return the checks that differ for a script."""
    if not case.definition.is_script:
        return {}
    ranks, shares = case.axes.ranks, script_checks.precision_shares(measurements)
    precision = _precision(case, measurements)
    if not case.axes.precision:
        precision = Check("not applicable", "no precision was asked for", {"shares": shares})
    elif case.axes.precision == FP8:
        precision = _judge([*script_checks.wrong_fp8(measurements)], **precision.facts)
    met = _distributed(case, device, measurements)
    checks = {
        "counted": _judge([*script_checks.idle_steps(measurements)] if shares else []),
        "precision": precision,
        "device": _device(measurements),
        "trained": _trained(measurements),
    }
    if (failures := [*script_checks.separate_ranks(ranks, measurements)]) or case.processes > 1:
        facts = {**met.facts, "parameters_equal": script_checks.parameters_equal(ranks, measurements)}
        checks["distributed"] = _judge([*failures, *filter(None, [met.reason])], **facts)
    if graphs := max((measurement.compiled_graphs or (0, 0))[1] for measurement in measurements):
        checks["compiled"] = _judge([*script_checks.recompilations(measurements)], graphs=graphs)
    return checks


def verify(case: Case, device: str, measurements: Measurements) -> dict[str, Check]:
    """Run every check on one trial's measurements, and return the results by name."""
    is_max = case.axes.tuning == "max"
    no_model = Check("not applicable", "there is no model")
    trains, multiplies = case.definition.trains, case.definition.has_precision
    maximised = [
        measurement.maximised
        for measurement in measurements
        if measurement.maximised and measurement.maximised.applied
    ]
    compiles = case.axes.tuning == "compiled" and case.axes.framework == TORCH
    compiles |= any(
        name in (COMPILED_STEP, COMPILED_OPTIMIZER) for record in maximised for name in record.applied
    )
    return {
        "counted": _counted(measurements) if trains else no_model,
        "precision": _precision(case, measurements) if multiplies else no_model,
        "device": _device(measurements) if multiplies else no_model,
        "trained": _trained(measurements) if trains else no_model,
        "distributed": (
            _distributed(case, device, measurements)
            if case.processes > 1
            else Check("not applicable", "there is one process")
        ),
        "link": _shaped_link(case, measurements),
        "compiled": (
            _compiled(measurements)
            if compiles
            else Check("not applicable", "torch.compile was not " + ("applied" if is_max else "asked for"))
        ),
        "losses": (
            _losses(maximised)
            if maximised
            else Check("not applicable", "max applied nothing" if is_max else "max was not asked for")
        ),
        "input": _input(case, measurements),
        **_of_script(case, device, measurements),
        **_layout_checks(case, measurements),
        **_params(case, measurements),
        **_inference_checks(case, measurements),
    }


def first_failure(checks: dict[str, Check]) -> str | None:
    """Return the reason of the first failed check, or None if none failed."""
    return next((check.reason for check in checks.values() if check.result == "failed"), None)
