"""The variables that hide a vendor's GPUs, and the physical ids that they list."""

from collections.abc import Sequence

from _torch_peer.drivers.interface.vendor import Part
from _torch_peer.errors import DriverError
from _torch_peer.model.topology import Device

#: Variables to set or, by None, to remove.
Changes = dict[str, str | None]


class Masking(Part):
    """The methods about physical ids, which frameworks use, do not start the driver."""

    def mask_for(self, handles: Sequence[int], devices: Sequence[Device]) -> tuple[str, str]:
        """A variable and the value that would leave only these of the GPUs that it sees now."""
        raise DriverError(f"{self.vendor.name} has no variable that hides devices")

    def unmask(self) -> Changes:
        """Lets a process see all the GPUs that it may open."""
        return dict.fromkeys(self.vendor.masks)

    def expose(
        self, own: str, printed_names: Sequence[str], visible_under: Changes | None
    ) -> Changes:
        """Lets the helper of GPU `own` work with these GPUs, itself among them.

        `visible_under` has the masks under which this process sees them all, if it does.
        """
        return self.unmask() if visible_under is None else visible_under

    def expose_for_timing(self, printed_names: Sequence[str], visible_under: Changes) -> Changes:
        """Lets one helper time copies between all these GPUs."""
        return self.expose(printed_names[0], printed_names, visible_under)

    def has_physical_gpus(self) -> bool:
        return False

    def physical_keys(self, physical_ids: Sequence[int]) -> list[str]:
        raise DriverError(f"{self.vendor.name} has no physical ids")

    def all_on_fast_links(self, physical_ids: Sequence[int]) -> bool:
        raise DriverError(f"{self.vendor.name} has no physical ids")
