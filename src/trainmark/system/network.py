"""Chooses the network over which the hosts of a trial meet."""

import ipaddress
import re
from collections.abc import Mapping

from trainmark.worker.facts import Host, Interface

# Local to one machine, or the way to its management controller.
_VIRTUAL = re.compile(r"lo\d*$|docker|podman|virbr|br-|cni|flannel|cali|lxc|lxd|veth|vmnet|usb|idrac|bmc")


class NoNetworkError(Exception):
    """The message gives the cause and the fix."""


def _subnet(interface: Interface) -> str:
    return str(ipaddress.ip_interface(f"{interface.address}/{interface.netmask or 32}").network)


def _named(hosts: Mapping[str, Host], wanted: str) -> dict[str, Interface]:
    chosen = {}
    for name, host in hosts.items():
        usable = {one.name: one for one in host.interfaces if one.address}
        if wanted not in usable:
            raise NoNetworkError(
                f"{name} has no interface {wanted} with an IPv4 address; "
                f"give --interface one of {', '.join(usable)}"
            )
        chosen[name] = usable[wanted]
    return chosen


def choose_interfaces(hosts: Mapping[str, Host], wanted: str | None) -> dict[str, Interface]:
    """The fastest subnet on which each host has an address of its own, or else each host's fastest link.

    Host names play no part: a host's own name often resolves to its loopback address.
    """
    if wanted:
        return _named(hosts, wanted)
    offered = {}
    for name, host in hosts.items():
        real = [one for one in host.interfaces if one.address and not _VIRTUAL.match(one.name)]
        if not real:
            raise NoNetworkError(
                f"{name} has no network interface that other hosts could reach; give --interface"
            )
        offered[name] = sorted(real, key=lambda one: -(one.bits_per_second or 0))
    for subnet in map(_subnet, next(iter(offered.values()))):
        chosen = {
            name: one for name, own in offered.items() for one in reversed(own) if _subnet(one) == subnet
        }
        if len({one.address for one in chosen.values()}) == len(hosts):
            return chosen
    return {name: own[0] for name, own in offered.items()}
