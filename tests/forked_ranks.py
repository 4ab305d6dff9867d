"""Forks the ranks of a test's script, so that they import PyTorch once and may outnumber the cores."""

import os
import socket
import sys
import traceback


def fork_ranks(be_rank, ranks):
    """Call `be_rank(rank, listener)` in a process for each rank, and exit with 1 if any fails."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    listener = socket.create_server(("127.0.0.1", 0))
    for rank in range(ranks):
        if os.fork() == 0:
            try:
                be_rank(rank, listener)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
    sys.exit(any([os.wait()[1] for _ in range(ranks)]))  # noqa: C419
