import collections
import json
import re

import pytest
from fabrics import RAIL, Model
from fleets import accept_report

from trainmark.analysis.acceptance.fabric import judge_records
from trainmark.plan.options.hostlist import fold
from trainmark.present.report import REPORT
from trainmark.store import records


def found(verdict):
    """Return the hosts of each kind of fault and part, with whether they are to be drained."""
    hosts = collections.defaultdict(list)
    for fault in verdict.faults:
        hosts[fault.kind, fault.part, fault.drains].append(fault.host)
    return {key: fold(names) for key, names in hosts.items()}


def adapter(host, device):
    return f"device {device} (GPU-{host}-{device}, nearest adapter mlx5_{device})"


def all_rails(hosts, factor, devices=range(8)):
    return {(f"n{host}", device): factor for host in hosts for device in devices}


def skipped(verdict):
    return {entry.what: entry.hosts for entry in verdict.not_checked}


@pytest.mark.parametrize("topology", [True, False])
@pytest.mark.parametrize(("hosts", "per_leaf"), [(2, 4), (3, 1), (6, 4), (7, 2), (10, 4), (48, 18), (64, 16)])
def test_a_sound_fabric_of_any_shape_raises_nothing_and_tests_every_host(hosts, per_leaf, topology):
    verdict = Model(hosts, per_leaf=per_leaf).verdict(topology)
    assert (verdict.faults, verdict.notes) == ([], [])
    assert [rail.hosts for rail in verdict.rails] == [hosts] * 8
    assert (verdict.collectives[-1].hosts, verdict.slowest_rank.ranks) == (hosts, 8 * hosts)
    relative = (
        ["each rail against other hosts"] if hosts == 2 else [] if topology else ["each switch's uplink"]
    )
    assert [*skipped(verdict)] == relative


def test_the_figures_for_published_ranges_are_those_of_the_network():
    verdict = Model().verdict()
    assert (verdict.rail_bytes_per_second, verdict.rail_message_bytes) == (pytest.approx(RAIL, 0.02), 2**30)
    assert [(size.hosts, size.ranks, size.message_bytes) for size in verdict.collectives] == [
        (hosts, 8 * hosts, 2**31) for hosts in (2, 4, 8, 16, 32, 64)
    ]
    assert [size.bus_bytes_per_second for size in verdict.collectives] == pytest.approx([8 * RAIL] * 6, 0.04)


LEAF, POD = "n[17-32]", "n[33-64]"
FAULTS = {
    "a slow adapter": ({"rail": {("n7", 3): 0.5}}, {("slow link", adapter("n7", 3), True): "n7"}),
    "a dead adapter": ({"rail": {("n7", 0): 0}}, {("failed", adapter("n7", 0), True): "n7"}),
    "a slow host": ({"rail": all_rails([7], 0.6)}, {("slow link", "all 8 rails", True): "n7"}),
    "three of four neighbours": (
        {"rail": all_rails([1, 2, 3], 0.5, [2])},
        {("slow link", adapter(host, 2), True): host for host in ("n1", "n2", "n3")},
    ),
    "a host that is slow only with all devices": (
        {"together": {"n7": 0.5}},
        {("slow link", "the PCIe bus and the links between devices", True): "n7"},
    ),
    "two such neighbours": (
        {"together": {"n7": 0.5, "n8": 0.5}},
        {("slow link", "the PCIe bus and the links between devices", True): "n[7-8]"},
    ),
    "one rail of a leaf": (
        {"rail": all_rails(range(17, 33), 0.5, [5])},
        {("slow switch", "switch s1", False): LEAF},
    ),
    "one rail everywhere": (
        {"rail": all_rails(range(1, 65), 0.5, [5])},
        {("slow switch", "the adapters and switches of the rail of device 5", False): "n[1-64]"},
    ),
    "a switch that is slow under load": (
        {"crowded": {"s1": 0.5}},
        {("slow switch", "switch s1", False): LEAF},
    ),
    "half an uplink": ({"uplink": {"s1": 0.5}}, {("slow uplink", "the uplink of switch s1", False): LEAF}),
    "a trickle": ({"uplink": {"s1": 0.01}}, {("slow uplink", "the uplink of switch s1", False): LEAF}),
    "a dead uplink": ({"uplink": {"s1": 0}}, {("failed", "the uplink of switch s1", False): LEAF}),
    "half an oversubscribed uplink": (
        {"uplink": {"s1": 0.5}, "oversubscription": 4},
        {("slow uplink", "the uplink of switch s1", False): LEAF},
    ),
    "one of three uplinks": (
        {"hosts": 48, "uplink": {"s1": 0.5}},
        {("slow uplink", "the uplink of switch s1", False): LEAF},
    ),
    "half an uplink beside a nearly empty switch": (
        {"hosts": 66, "uplink": {"s1": 0.5}},
        {("slow uplink", "the uplink of switch s1", False): LEAF},
    ),
    "a pod's uplink": (
        {"hosts": 128, "leaves_per_pod": 2, "per_leaf": 16, "uplink": {"p1": 0.4}},
        {("slow uplink", "the uplink of switch p1", False): POD},
    ),
    "a leaf's uplink, and not its pod's": (
        {"hosts": 192, "leaves_per_pod": 4, "uplink": {"s1": 0.01}},
        {("slow uplink", "the uplink of switch s1", False): LEAF},
    ),
    "the only uplink, below one host's rate": (
        {"hosts": 32, "uplink": {"s1": 0.02}},
        {("slow uplink", "the path between switch s0 and switch s1", False): "n[1-32]"},
    ),
    "a dead path between sound hosts": (
        {"path": {frozenset(("n1", "n2")): 0}},
        {("failed", "the path between n1 and n2 on the rail of device 7", False): "n[1-2]"},
    ),
    "a straggler": ({"compute": {("n9", 2): 0.7}}, {("straggler", "device 2 (GPU-n9-2)", True): "n9"}),
    "sums that are always wrong": (
        {"wrong": {"n7": range(99)}},
        {("wrong result", "all 8 rails", True): "n7"},
    ),
    "two wrong sums": ({"wrong": {"n7": (1, 3)}}, {("wrong result", "the devices and adapters", True): "n7"}),
    "one wrong sum": (
        {"wrong": {"n7": (4,)}},
        {("wrong result", "the network between n[7-8]", False): "n[7-8]"},
    ),
    **{
        f"a host that dies in round {number}": (
            {"dies": {"n7": number}},
            {("untested", "the network", True): "n7"},
        )
        for number in (1, 4, 5, 8, 11)
    },
}


@pytest.mark.parametrize(("model", "expected"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named_and_nothing_else(model, expected):
    assert found(Model(**model).verdict()) == expected


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (
            {"hosts": 8, "per_leaf": 4, "uplink": {"s1": 0.05}},
            {("slow uplink", "the path between n[1-4] and n[5-8]", False): "n[1-8]"},
        ),
        (
            {"rail": all_rails(range(17, 33), 0.5, [5])},
            {("slow switch", f"the switch of {LEAF}", False): LEAF},
        ),
        (
            {"hosts": 32, "per_leaf": 4, "crowded": {"s1": 0.3}},
            {("slow switch", "the network between n[5-8]", False): "n[5-8]"},
        ),
    ],
)
def test_without_a_topology_the_hosts_order_names_the_part(model, expected):
    assert found(Model(**model).verdict(topology=False)) == expected


def test_a_fault_gives_its_rates_and_its_evidence():
    [rail] = Model(rail={("n7", 3): 0.5}, noise=0).verdict().faults
    assert rail.text == (
        f"with n[5-6,8], the rail of {adapter('n7', 3)} reaches 24.0 GB/s at best in 3 tests, "
        "against 48.0 GB/s for other hosts"
    )
    [rank] = Model(compute={("n9", 2): 0.5}).verdict().faults
    assert "wait for rank 66 on its device 2" in rank.text
    assert float(re.search(r"take (\S+) times", rank.text)[1]) == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("topology", [True, False])
@pytest.mark.parametrize("hosts", [32, 64, 70])
def test_oversubscription_by_design_is_told_and_is_no_fault(hosts, topology):
    verdict = Model(hosts, oversubscription=4).verdict(topology)
    assert verdict.faults == []
    [note] = verdict.notes
    assert float(re.search(r"oversubscribed (\S+) to 1", note)[1]) == pytest.approx(4, abs=0.2)


def test_a_known_bad_host_gets_no_group_blamed_and_spoils_no_figure():
    verdict = Model(hosts=32, per_leaf=4, crowded={"s1": 0.4}).verdict(known_bad=["n6"])
    assert verdict.faults == []
    assert skipped(verdict)["the all-reduce over n[5-8]"] == "n[5-8]"
    assert [size.hosts for size in verdict.collectives] == [2, 4, 8, 16]
    assert "the typical rate of groups of 32 hosts" in skipped(verdict)
    assert min(size.slowest_bytes_per_second for size in verdict.collectives) > 0.9 * 8 * RAIL


def test_a_slow_host_is_kept_out_of_the_groups_and_that_is_listed():
    verdict = Model(rail={("n7", 3): 0.1}).verdict()
    assert skipped(verdict) == {"the job over all hosts": "n7"}
    assert verdict.collectives[-1].hosts == 63
    assert verdict.collectives[-1].bus_bytes_per_second == pytest.approx(8 * RAIL, 0.04)


def test_hosts_behind_a_dead_uplink_are_not_waited_for_in_the_groups():
    verdict = Model(uplink={"s1": 0}).verdict()
    assert (skipped(verdict), verdict.collectives[-1].hosts) == ({"the job over all hosts": LEAF}, 48)


def test_an_uplink_that_could_not_be_loaded_is_not_passed():
    assert [*skipped(Model(18).verdict())] == ["the uplink of switch s0"]


@pytest.mark.parametrize(
    ("hosts", "per_leaf", "topology", "fault"),
    [
        (53, 2, True, {}),
        (63, 4, False, {}),
        (24, 2, True, {"together": {"n11": 0.5}}),
        (46, 2, True, {"rail": {("n11", 1): 0}}),
        (36, 3, True, {"dies": {"n11": 5}}),
        (20, 2, True, {"rail": {("n11", 1): 0.5}}),
        (58, 3, True, {"dies": {"n11": 2}}),
    ],
)
def test_pairs_that_crowd_a_thin_uplink_get_no_sound_host_blamed(hosts, per_leaf, topology, fault):
    for seed in range(3):
        model = Model(hosts, 2, per_leaf, oversubscription=per_leaf, seed=seed, **fault)
        assert {fault.host for fault in model.verdict(topology).faults} == ({"n11"} if fault else set())


def test_a_host_that_is_alone_on_its_switch_may_have_a_slow_uplink():
    [fault] = Model(17, uplink={"s1": 0.01}).verdict().faults
    assert fault.host == "n17"
    assert fault.text.endswith(
        "switch s1 has no sound host to compare with, so it could be the cause instead"
    )


def test_a_host_that_is_lost_after_one_slow_test_does_not_pass():
    verdict = Model(8, rail={("n7", 0): 0.5}, dies={"n7": 2}).verdict()
    assert found(verdict)["untested", "the network", True] == "n7"


def test_a_rank_that_is_slow_in_only_one_job_is_no_straggler():
    class Recovering(Model):
        def test_groups(self, groups, computes=False):
            tests = super().test_groups(groups, computes)
            self.compute = {} if computes else self.compute
            return tests

    assert Recovering(8, compute={("n3", 0): 0.5}).verdict().faults == []


def test_where_nothing_works_no_host_is_drained():
    verdict = Model(8, rail=all_rails(range(1, 9), 0)).verdict()
    assert found(verdict) == {("failed", "the network between n[1-8]", False): "n[1-8]"}
    assert (verdict.rail_bytes_per_second, verdict.collectives) == (None, [])


def test_one_host_has_no_fabric():
    verdict = Model(1).verdict()
    assert (verdict.faults, [*skipped(verdict)]) == ([], ["the fabric"])


BROKEN = {"rail": {("n7", 3): 0.5, ("n20", 1): 0.5}, "uplink": {"s2": 0.5}, "compute": {("n9", 2): 0.6}}


@pytest.mark.parametrize(
    ("retry", "left"),
    [
        ({}, ""),
        ({"only": ("n1", "n7")}, "n[9,20,33-48]"),
        ({"only": ("n1", "n9")}, "n[7,20,33-48]"),
        ({"only": ("n1", "n7"), **BROKEN}, "n[7,9,20,33-48]"),
        ({"only": ("n1", "n7", "n20"), **BROKEN}, "n[7,9,20,33-48]"),
        ({"only": ("n7", "n20"), **BROKEN}, "n[7,9,20,33-48]"),
        ({"only": ("n7",)}, "n[7,9,20,33-48]"),
        ({"only": ("n9",)}, "n[7,9,20,33-48]"),
        ({"only": ("n33", "n34")}, "n[7,9,20,33-48]"),
        ({"rail": {("n50", 0): 0.5}}, "n50"),
    ],
)
def test_a_retry_clears_only_what_it_has_measured_again(retry, left):
    verdict = Model(**retry).verdict(earlier=[Model(**BROKEN).measure()])
    assert fold(fault.host for fault in verdict.faults) == left


@pytest.mark.parametrize(("hosts", "fleets"), [(64, 20), pytest.param(1000, 20, marks=pytest.mark.thorough)])
def test_noise_and_stalls_raise_few_false_alarms(hosts, fleets):
    models = (Model(hosts, noise=0.05, stall_chance=0.002, oversubscription=2, seed=n) for n in range(fleets))
    alarms = [found(verdict) for model in models if (verdict := model.verdict()).faults]
    print(f"{len(alarms)} of {fleets}", alarms)  # pytest -s shows the measured rate
    assert len(alarms) <= 0.05 * fleets


def test_a_thousand_hosts_take_few_rounds_and_a_small_record():
    faults = {"rail": {("n777", 3): 0.5}, "uplink": {"s9": 0.5}, "compute": {("n999", 7): 0.7}}
    model = Model(1000, per_leaf=32, leaves_per_pod=8, noise=0.03, **faults)
    stored = records.encode(fabric := model.measure())
    assert model.rounds <= 22
    assert len(stored) < 10e6
    assert found(judge_records([records.parse(type(fabric), json.loads(stored))], model.names, set())) == {
        ("slow link", adapter("n777", 3), True): "n777",
        ("slow uplink", "the uplink of switch s9", False): "n[289-320]",
        ("straggler", "device 7 (GPU-n999-7)", True): "n999",
    }


def test_the_report_names_the_adapter_and_shows_the_rates(tmp_path):
    fabric = Model(8, per_leaf=4, rail={("n7", 3): 0.5}, noise=0).measure()
    report = accept_report(tmp_path, fabric=fabric, hosts=8, each_host=True)
    assert report.acceptance.look_at == {"n7": [adapter("n7", 3)]}
    text = " ".join(REPORT.render(report, "text").split())
    assert "device 3 24.00 n7" in text
    assert "7 56 1 In every row: message 2 GiB; median, GB/s 384.0; slowest 384.0." in text
    assert "s0 3 384.0 1,152" in text
