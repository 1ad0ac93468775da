"""Transfers between Intel GPUs."""

from _torch_peer.drivers.interface.transfers import Collectives, Transfers


class IntelTransfers(Transfers):
    """One helper holds both GPUs of a pair."""

    map_check = "make_resident"
    map_action = "making the owner's memory resident on the accessing GPU"
    engines = ("copy", "kernel")
    in_one_process = True  # Level Zero shares memory within a context
    query_crosses_link = True
    collectives = Collectives(
        name="oneCCL",
        # In newer releases, the SYCL kernels of all-reduce and allgatherv ignore the first.
        off_after_fault=("CCL_TOPO_P2P_ACCESS", "CCL_ENABLE_SYCL_KERNELS"),
    )
