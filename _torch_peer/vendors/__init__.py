"""The vendors. Only their files know masks, UUID spellings, link kinds and error names."""

from ..vendor import FastLink, Vendor
from . import intel, nvidia

#: In the order in which they are tried.
ALL: tuple[Vendor, ...] = (nvidia.Nvidia(), intel.Intel())

BY_NAME = {vendor.name: vendor for vendor in ALL}
FAST_LINKS: dict[str, FastLink] = {k: v for vendor in ALL for k, v in vendor.fast_links.items()}

# ROCm has no vendor here, but torch answers for it under these.
_OTHER_MASKS = {"cuda": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")}


def of_type(device_type: str) -> list[Vendor]:
    return [vendor for vendor in ALL if vendor.device_type == device_type]


def masks_of(device_type: str) -> list[str]:
    own = [mask for vendor in of_type(device_type) for mask in vendor.masks]
    return list(dict.fromkeys([*own, *_OTHER_MASKS.get(device_type, ())]))
