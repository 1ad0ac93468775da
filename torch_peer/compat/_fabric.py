"""The checks, common to vLLM and SGLang, of whether a group's ranks share one NVLink domain."""

import torch.distributed as dist

from torch_peer.distributed import GroupTopology


def has_several_ranks(group: "dist.ProcessGroup") -> bool:
    """Whether torch.distributed has started, and this group has more than one rank."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def on_one_fabric(peers: GroupTopology) -> bool:
    """Whether all ranks are on one working multi-node fabric, with no veto between any two."""
    shares_fabric = all(peers.same_fabric(0, rank) for rank in range(peers.size))
    return shares_fabric and peers.first_veto() is None


def in_one_clique(peers: GroupTopology) -> bool:
    """Whether all ranks are on one fabric, or on the NVSwitch of one host."""
    if on_one_fabric(peers):
        return True
    return peers.all_peers and all(_shares_switch(peers, rank) for rank in range(peers.size))


def _shares_switch(peers: GroupTopology, rank: int) -> bool:
    """Whether a rank's GPU is on the same host's NVSwitch as the first rank's."""
    if peers.vendor(rank) != "nvidia" or not peers.same_host(0, rank):
        return False
    return peers.link(0, rank).kind in ("nvswitch", "same_card")
