"""Picks an all-reduce strategy that every rank agrees on. Run it with torchrun."""

import os

import torch
import torch.distributed as dist

import torch_peer
from torch_peer.distributed import group_topology


def choose_strategy(device: int) -> str:
    peers = group_topology(device=device, verify=True)
    if peers.fully_connected:
        return "one-shot over peer memory"
    if any(len(island) > 1 for island in peers.islands):
        return f"hierarchical over {peers.islands}"
    return "ring through the host"


@torch.compile(fullgraph=True, backend="aot_eager")
def pack_for(values: torch.Tensor, device: int, neighbour: int) -> torch.Tensor:
    # The query is a constant here, so the graph holds only one of the branches.
    if torch_peer.can_device_access_peer(device, neighbour):
        return values.clone()
    return values.half()  # going through the host is slow, so send half the bytes


def main() -> None:
    dist.init_process_group("gloo")  # or "nccl": group_topology starts no communicator
    device, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    strategy = choose_strategy(device)
    neighbour = (device - 1) % local_size
    packed = pack_for(torch.ones(4), device, neighbour)
    if dist.get_rank() == 0:
        print(f"{strategy}; {device} sends {packed.dtype} to {neighbour}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
