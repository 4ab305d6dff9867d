import copy

import pytest
import torch
import torch.distributed as dist
from commands import ROOT, distances_from_ddp
from embedding_ranks import HABITS
from torch import nn

from trainmark.api import SGD, Part
from trainmark.plan.options.strategies import STRATEGIES
from trainmark.worker import strategies
from trainmark.worker.strategies.fsdp import FullySharded, find_blocks
from trainmark.worker.strategies.p3 import schedule

EXACT = ["layerwise", "priority", "priority:0.001", "fsdp:0.001", str(ROOT / "examples" / "one_message.py")]
ROUNDING = 1e-4


@pytest.fixture(scope="module", params=[pytest.param(ranks, marks=pytest.mark.system) for ranks in (2, 3)])
def found(request):
    return distances_from_ddp(request.param, *EXACT, "ddp-fp16", "none")


def test_ddp_equals_a_loop_over_the_ranks_batches(found):
    assert found["by hand"] < ROUNDING


@pytest.mark.parametrize("scenario", ["sgd", "adam", "clip_norm", "clip_value", "unused", "overflow"])
def test_strategies_reach_ddps_weights(found, scenario):
    assert {name: found[f"{name} {scenario}"] for name in EXACT} == pytest.approx(
        dict.fromkeys(EXACT, 0), abs=ROUNDING
    )


def test_one_dropped_slice_shows(found):
    assert min(found[f"{name} dropped"] for name in EXACT) > 100 * ROUNDING


def test_an_overflow_on_one_rank_is_skipped_by_all(found):
    assert [found[f"{name} overflow skipped"] for name in EXACT] == [2] * len(EXACT)


def test_compressed_gradients_come_near_and_no_exchange_does_not(found):
    assert 1e-6 < found["ddp-fp16 sgd"] < 2e-3
    assert found["none sgd"] > 0.05


def test_priority_in_a_script_of_ones_own_equals_ddp(found):
    assert max(found["own script"], found["own script, scaled"]) < ROUNDING


def test_priority_refuses_what_would_give_other_weights(found):
    assert "clip_norm=" in found["clipped outside"]
    assert "bias has a gradient that is not exchanged" in found["unfrozen"]
    assert "no_sync()" in found["second backward"]


@pytest.mark.parametrize("scenario", ["sgd", "adam", "clip_norm", "clip_value", "accumulation", "overflow"])
@pytest.mark.parametrize("link", ["fast", "slow"])
def test_sending_the_touched_rows_reaches_ddps_weights(found, link, scenario):
    trained = found["embeddings"][f"{link} {scenario}"]
    assert trained["distance"] < ROUNDING / 10
    assert trained["defers_updates"] == (link == "slow")
    assert trained["tables_by_rows"].keys() == {
        f"{name}.weight" for name in ("padded", "shared", "bag", "rare", "sparse")
    }


@pytest.mark.parametrize(("habit", "by_rows"), HABITS.items())
def test_rows_change_nothing_for_an_unusual_script(found, habit, by_rows):
    trained = found["embeddings"][habit]
    assert (trained["distance"] < 1e-6, bool(trained["tables_by_rows"])) == (True, by_rows)


def test_a_gradient_outside_the_touched_rows_is_refused_with_a_fix_that_works(found):
    assert "rows=False" in found["embeddings"]["late penalty"]
    assert found["embeddings"]["whole"]["tables_by_rows"] == {}


def test_the_worker_has_every_strategy_that_a_plan_may_name():
    assert STRATEGIES.keys() <= strategies.STRATEGIES.keys()


def test_the_most_urgent_ready_slice_goes_first():
    # The last layer's three slices are ready at once, and the others overtake them as they come.
    assert schedule.by_need([1.5, 0.5, 0, 0, 0], [1] * 5) == [2, 1, 0, 3, 4]
    assert schedule.by_need([9, 5, 0], [1] * 3) == [2, 1, 0] == schedule.by_readiness([9, 5, 0])


def test_a_fast_link_gets_the_fewest_messages_that_end_in_time():
    def grouped(sending, delay):
        return [[*run] for run in schedule.few_messages([0, 10, 20, 30], [sending] * 4, delay)]

    assert grouped(1, delay=0) == [[0, 1, 2], [3]]  # the first three are sent from 20 to 23
    assert grouped(1, delay=3) == [[0, 1, 2, 3]]
    assert grouped(4, delay=0) == [[0], [1, 2], [3]]  # three would take from 20 to 32
    assert grouped(10, delay=0) == [[0], [1], [2], [3]]


def test_small_neighbours_share_a_message():
    assert [[*run] for run in schedule.pack([1, 2, 9, 1, 1, 3], 4)] == [[0, 1], [2], [3, 4], [5]]


def test_the_first_layers_get_short_messages_however_large_a_slice_is():
    assert [len(run) for run in schedule.pack([100_000] * 16, 10**9)] == [2, 2, 4, 8]
    assert [len(run) for run in schedule.pack([100_000] * 16, 10**9, before=800_000)] == [8, 8]


def test_fsdp_gathers_on_their_own_only_blocks_with_no_tied_weight():
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(3))
    blocks[2][0].weight = blocks[1][0].weight
    assert find_blocks(blocks, 1) == [blocks[0]]
    assert find_blocks(blocks, 1000) == []


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_under_fsdp_a_recurrent_layer_that_flattens_as_for_cudnn_sees_its_updates(one_rank, monkeypatch):
    @torch.no_grad()
    def flatten(layer):
        for weight in layer._flat_weights:
            weight.set_(weight.clone())

    sharded, x = nn.GRU(4, 4), torch.randn(3, 2, 4)
    plain, outputs = copy.deepcopy(sharded), []
    strategy = FullySharded(Part(sharded, SGD(0.5)), None, None)
    strategy.device = torch.device("cpu")
    strategy.wrap(sharded)
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten)
    for layer in (sharded, plain):
        optimizer = torch.optim.SGD(layer.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            (output := layer(x)[0]).sum().backward()
            optimizer.step()
        outputs.append(output)
    torch.testing.assert_close(*outputs)
