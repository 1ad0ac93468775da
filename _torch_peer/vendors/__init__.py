"""The vendors. Only their files know masks, UUID spellings, link kinds and error names."""

from ..vendor import FastLink, Vendor
from . import amd, intel, nvidia

#: In the order in which they are tried.
ALL: tuple[Vendor, ...] = (nvidia.Nvidia(), amd.Amd(), intel.Intel())

BY_NAME = {vendor.name: vendor for vendor in ALL}
FAST_LINKS: dict[str, FastLink] = {k: v for vendor in ALL for k, v in vendor.fast_links.items()}


def of_type(device_type: str) -> list[Vendor]:
    return [vendor for vendor in ALL if vendor.device_type == device_type]


def masks_of(device_type: str) -> list[str]:
    return list(dict.fromkeys(mask for vendor in of_type(device_type) for mask in vendor.masks))
