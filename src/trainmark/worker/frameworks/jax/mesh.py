"""The ranks of a trial as a mesh of one axis, with one device in each process."""

from __future__ import annotations

from typing import Any, Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "ranks"
# Running statistics and losses differ between ranks, as under DDP, so what is "own" is not checked.
OWN, SPLIT = PartitionSpec(), PartitionSpec(AXIS)


class Ranks:
    def __init__(self, device: Any, count: int) -> None:
        self.device, self.count = device, count
        self._mesh = Mesh(np.array(jax.devices(device.platform)), (AXIS,)) if count > 1 else None

    def spread(self, tree: Any, how: PartitionSpec = OWN) -> Any:
        """This process's arrays as its shards of arrays that span the ranks."""
        mesh = self._mesh

        def join(array: Any) -> Any:
            assert mesh
            shape = (len(array) * self.count, *array.shape[1:]) if how == SPLIT else array.shape
            return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, how), [array])

        return jax.tree.map(join, tree) if mesh else tree

    def local(self, tree: Any) -> Any:
        return jax.tree.map(lambda array: array.addressable_data(0), tree) if self._mesh else tree

    def on_each(self, function: Callable[..., Any], *arguments: PartitionSpec) -> Callable[..., Any]:
        if self._mesh is None:
            return function
        options: dict[str, Any] = {"mesh": self._mesh, "in_specs": arguments, "out_specs": OWN}
        if hasattr(jax, "shard_map"):
            return jax.shard_map(function, check_vma=False, **options)
        from jax.experimental.shard_map import shard_map

        return shard_map(function, check_rep=False, **options)  # type: ignore[no-any-return]
