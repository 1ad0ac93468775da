import struct

import pytest

from torch_peer._verify.hints import advice

GPU, BRIDGE = "0000:04:00.0", "0000:00:02.0"


def sysfs(root, iommu, config):
    gpu = root / "devices/pci0000:00" / BRIDGE / GPU
    (gpu / "iommu_group").mkdir(parents=True)
    (gpu / "iommu_group/type").write_text(f"{iommu}\n")
    (gpu.parent / "config").write_bytes(config)
    (root / GPU).symlink_to(gpu)
    return str(root)


def config_space(acs_control):
    """Advanced error reporting at 0x100, then ACS at 0x148."""
    space = bytearray(4096)
    struct.pack_into("<I", space, 0x100, 0x148 << 20 | 0x1_0001)
    struct.pack_into("<IHH", space, 0x148, 0x1_000D, 0x1F, acs_control)
    return bytes(space)


def test_a_translating_iommu_and_a_redirecting_bridge_are_named(tmp_path):
    root = sysfs(tmp_path, "DMA-FQ", config_space(0x1D))
    corrupt, timeout = (advice(status, [GPU], root) for status in ("corrupt", "timeout"))
    assert corrupt.startswith(f"To try: the IOMMU translates for {GPU} (mode DMA-FQ)")
    assert timeout.startswith(f"To try: ACS redirects peer traffic at {BRIDGE}")


def test_what_is_seen_to_be_off_is_not_blamed(tmp_path):
    root = sysfs(tmp_path, "identity", config_space(0x01))
    assert advice("corrupt", [GPU], root) == "To try: try another driver release"


@pytest.mark.parametrize("readable", [64, 0])
def test_without_root_the_user_is_told_how_to_look(tmp_path, readable):
    assert "lspci" in advice("timeout", [GPU], sysfs(tmp_path, "identity", bytes(readable)))


def test_a_looping_capability_list_ends(tmp_path):
    space = bytes(0x100) + struct.pack("<I", 0x100 << 20 | 1) + bytes(0xEFC)
    assert "ACS" not in advice("timeout", [GPU], sysfs(tmp_path, "identity", space))
