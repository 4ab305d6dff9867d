"""Brings Horovod's ranks together, whether its own launcher started them or trainmark did."""

from __future__ import annotations

import json
import os
import socket
import threading
from typing import Any

import torch

from ..frameworks.pytorch.peers import Group
from ..protocol import MEGABYTE, Member, Spec, UnsupportedError

_PMI_ANSWERS = {
    "init": "response_to_init pmi_version=1 pmi_subversion=1",
    "get_maxes": "maxes kvsname_max=256 keylen_max=64 vallen_max=1024",
    "get_appnum": "appnum appnum=0",
    "get_my_kvsname": "my_kvsname kvsname=trainmark",
    "get_universe_size": "universe_size size=-1",
    "finalize": "finalize_ack",
}


def horovod() -> Any:
    try:
        import horovod.torch as hvd
    except ImportError as error:
        raise UnsupportedError(
            f"this stack has no Horovod ({error}); name one that has with --stack, or --python for synthetic"
        ) from error
    return hvd


class HorovodPeers:
    """Ranks that horovodrun or an MPI launcher started, or one alone."""

    backend = "horovod"

    def __init__(self) -> None:
        horovod().init()

    def gather(self, value: Any) -> list[Any]:
        mine = torch.tensor(list(json.dumps(value).encode() + b"\n"), dtype=torch.uint8)
        return [json.loads(line) for line in horovod().allgather(mine).numpy().tobytes().splitlines()]


def _serve_pmi(line: socket.socket, store: Any, ranks: int, mapping: str) -> None:
    """Answers what MPICH and its relatives ask of their launcher, from the ranks' own key-value store."""
    barriers = 0
    store.set("pmi/PMI_process_mapping", mapping)
    for request in line.makefile():
        fields = dict(word.split("=", 1) for word in request.split() if "=" in word)
        command, key = fields.get("cmd", ""), f"pmi/{fields.get('key')}"
        if command == "put":
            store.set(key, fields["value"])
            store.set(f"{key}/known", "1")
            answer = "put_result rc=0"
        elif command == "get":
            is_known = key == "pmi/PMI_process_mapping" or store.add(f"{key}/known", 0)
            answer = f"get_result rc=0 value={store.get(key).decode()}" if is_known else "get_result rc=-1"
        elif command == "barrier_in":
            barriers += 1
            if store.add(f"pmi-barrier/{barriers}", 1) == ranks:
                store.set(f"pmi-barrier/{barriers}/open", "1")
            store.wait([f"pmi-barrier/{barriers}/open"])
            answer = "barrier_out"
        elif command in _PMI_ANSWERS:
            answer = f"{_PMI_ANSWERS[command]} rc=0"
        else:
            break  # MPI has given up, or asks for more than starting needs: it fails and says so
        line.sendall(f"cmd={answer}\n".encode())
    line.close()


def _offer_pmi(group: Group, rank: int, hosts: list[str]) -> None:
    nodes = list(dict.fromkeys(hosts))  # a host's ranks are consecutive
    runs: list[list[int]] = []
    for number, count in enumerate(map(hosts.count, nodes)):
        if runs and runs[-1][2] == count:
            runs[-1][1] += 1
        else:
            runs.append([number, 1, count])
    mapping = "(vector," + ",".join(f"({first},{many},{each})" for first, many, each in runs) + ")"
    ours, theirs = socket.socketpair()
    os.environ.update(PMI_FD=str(theirs.detach()), PMI_RANK=str(rank), PMI_SIZE=str(len(hosts)))
    threading.Thread(target=_serve_pmi, args=(ours, group.store, len(hosts), mapping), daemon=True).start()


def join(spec: Spec, group: Group, rank: int, members: list[Member]) -> None:
    """Start Horovod among ranks that have met already, by standing in for its MPI's launcher."""
    hvd = horovod()
    if spec.strategy_megabytes:
        os.environ["HOROVOD_FUSION_THRESHOLD"] = str(int(spec.strategy_megabytes * MEGABYTE))
    for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_", "OMPI_COMM_WORLD_"))]:
        del os.environ[name]  # they belong to whatever started this host's agent
    if hvd.mpi_built():
        # Behind a shaped link each rank counts as a host, or MPI would use shared memory.
        _offer_pmi(
            group, rank, [str(one.process) if spec.link_bits_per_second else one.host for one in members]
        )
        hvd.init()
    if not hvd.is_initialized() or hvd.size() != spec.ranks:
        raise UnsupportedError(
            "run can start only a Horovod that is built on MPICH or a relative of it; "
            "for this one use `horovodrun trainmark synthetic --strategy horovod`"
        )
