"""Which machines Intel's driver could report."""

from _torch_peer.drivers.interface.files import Files
from _torch_peer.drivers.interface.naming import DASHED_UUID


class IntelFiles(Files):
    may_lack_pci_address = True
    uuid_pattern = f"([A-Z]{{3}}-)?{DASHED_UUID}"  # version 1 of the format allowed it
