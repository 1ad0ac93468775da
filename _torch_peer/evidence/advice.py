"""What to try about a faulty pair."""

from collections.abc import Sequence

from _torch_peer.drivers import sysfs
from _torch_peer.drivers.interface import Vendor
from _torch_peer.evidence.rules import Cause, Outcome

FOR_A_PCIE_LINK = "reseat the card and any riser, and look at the slot's settings in the firmware"
FOR_A_LOST_GPU = "read the kernel log; reset the GPU, or reboot"
_MOST_ADDRESSES_NAMED = 8


def advice(vendor: Vendor, outcome: Outcome, kind: str, addresses: Sequence[str]) -> str:
    """Returns what to try, likeliest first.

    `kind` is that of the faulty link or links, and `addresses` are their GPUs' on PCI, where known.
    """
    is_fast = kind in vendor.links.fast_links
    tips = [vendor.transfers.advice_for(outcome.error_name, addresses, is_over_pcie=not is_fast)]
    if outcome.cause is Cause.LOST_GPU:
        if not outcome.checks:  # it was not the link that did it
            return FOR_A_LOST_GPU
        tips.append(FOR_A_LOST_GPU)
    if outcome.cause is Cause.LINK_ERROR and not is_fast:
        tips.append("check that the driver supports peer access on these GPUs, and is stock")
    if is_fast:
        tips.append(vendor.links.fast_links[kind].advice)
    elif kind != "same_card":
        # The IOMMU usually corrupts, and ACS usually hangs.
        on_pcie = [_iommu(addresses), _acs(addresses)]
        tips += reversed(on_pcie) if outcome.cause is Cause.HUNG else on_pcie
    tips.append("another driver release")
    return "; ".join(tip for tip in tips if tip)


def _iommu(addresses: Sequence[str]) -> str | None:
    """None if the IOMMU is known not to be the cause."""
    modes = {address: sysfs.iommu_mode(address) for address in addresses}
    translated = [address for address, mode in modes.items() if mode and mode.startswith("DMA")]
    if translated:
        return (
            f"the IOMMU translates for {_some_of(translated)} (mode {modes[translated[0]]}), so "
            "boot with iommu=pt (iommu.passthrough=1 on Arm) or turn the IOMMU off"
        )
    if modes and None not in modes.values():
        return None
    return "check whether the IOMMU is on, and if so boot with iommu=pt or turn it off"


def _acs(addresses: Sequence[str]) -> str | None:
    """None if ACS is known not to be the cause."""
    bridges: set[str] = set()
    for address in addresses:
        bridges.update(sysfs.bridges_above(address))
    states = {bridge: sysfs.acs_redirects(bridge) for bridge in sorted(bridges)}
    redirecting = [bridge for bridge, state in states.items() if state]
    if redirecting:
        return f"ACS redirects peer traffic at {_some_of(redirecting)}, so turn ACS off there"
    if states and None not in states.values():
        return None
    return "check for ACS on the PCIe bridges (ACSCtl in 'sudo lspci -vvv'), and turn it off"


def _some_of(addresses: Sequence[str]) -> str:
    named = ", ".join(addresses[:_MOST_ADDRESSES_NAMED])
    others = len(addresses) - _MOST_ADDRESSES_NAMED
    return f"{named} and {others} more" if others > 0 else named
