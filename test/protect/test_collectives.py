"""NCCL's limits, set through real NCCL process groups. No communicator starts on the simulator."""

import datetime
import logging.handlers
import os

import pytest
import torch
import torch.distributed as dist
from toolkit import (
    Fork,
    between,
    case,
    events,
    forked,
    healthy,
    link,
    on,
    scratch,
    shipped,
    simulate,
    simulated,
    with_warnings,
)

import torch_peer
from torch_peer import PeerError, patch_torch

pytestmark = [simulated, pytest.mark.usefixtures("cuda_torch")]

OFF = {"NCCL_P2P_DISABLE": "1", "NCCL_WIN_ENABLE": "0"}
OFF_ON_A_SWITCH = {**OFF, "NCCL_NVLS_ENABLE": "0"}
NEAR_ONLY = {"NCCL_P2P_LEVEL": "PIX", "NCCL_WIN_ENABLE": "0"}
FAR_FAULT = shipped("pcie-8gpu", between((0, 2), fault="corrupt"))


def settings():
    names = ("NCCL_P2P", "NCCL_NVLS", "NCCL_WIN", "CCL_")
    return {name: value for name, value in os.environ.items() if name.startswith(names)}


def job(size, before=torch.cuda.set_device, after=lambda: None, backend="nccl", verify=True):
    """Each rank's settings, log lines and warnings, or its error."""
    store_file = str(scratch() / "store")

    def start(rank):
        before(rank)
        if verify is True or rank in verify:
            patch_torch(verify=True)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        after()

    def rank_main(rank):
        nonlocal store
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store, log = dist.FileStore(store_file, -1), logging.handlers.BufferingHandler(99)
        logging.getLogger("torch_peer").addHandler(log)
        try:
            _, caught = with_warnings(lambda: start(rank))
            result = settings(), [record.getMessage() for record in log.buffer], caught
        except PeerError as error:
            result = str(error)
        store.set(f"done/{rank}", "")
        store.wait([f"done/{other}" for other in range(size)], datetime.timedelta(seconds=80))
        return result

    store = None
    return [rank.result() for rank in [Fork(rank_main, rank) for rank in range(size)]]


def settings_of(results):
    assert [caught for _, _, caught in results] == [[]] * len(results)
    return [found for found, _, _ in results]


def own_mask(rank):
    os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)


@pytest.mark.parametrize("before", [torch.cuda.set_device, own_mask])
def test_a_host_is_tested_once_and_all_its_ranks_get_the_narrowest_setting(before):
    simulate(FAR_FAULT)
    results = job(4, before)
    assert settings_of(results) == [NEAR_ONLY] * 4
    (line,) = [line for _, log, _ in results for line in log]
    assert "set NCCL_P2P_LEVEL=PIX NCCL_WIN_ENABLE=0" in line
    assert len(events("ipc_opened")) == 12


def test_a_fault_on_a_switch_also_stops_its_reductions():
    simulate(shipped("hgx-h100", link(2, 1, fault="corrupt_large")))
    assert settings_of(job(3)) == [OFF_ON_A_SWITCH] * 3


def test_a_healthy_job_gets_no_setting_and_touches_only_its_gpus():
    simulate(case("one-bad-pair"))
    assert job(2) == [({}, [], [])] * 2
    assert set(events("context_created")) == {(0,), (1,)}


def test_ranks_that_have_not_chosen_their_gpus_may_take_any():
    simulate(shipped("pcie-8gpu", between((6, 7), fault="zeros")))
    assert settings_of(job(2, before=int)) == [OFF] * 2


def test_a_gloo_job_is_not_tested_and_starts_no_driver():
    simulate("iommu-corrupt")
    assert job(2, before=int, backend="gloo") == [({}, [], [])] * 2
    assert events("cuda_initialised") == []


@pytest.mark.parametrize("backend", [None, "cpu:gloo,cuda:nccl"])
def test_other_ways_to_ask_for_nccl(backend):
    simulate("iommu-corrupt")
    assert settings_of(job(2, backend=backend)) == [OFF] * 2


def test_a_gloo_world_agrees_as_a_whole_at_its_first_nccl_group():
    simulate(FAR_FAULT)
    results = job(4, backend="gloo", after=lambda: dist.new_group([2, 3], backend="nccl"))
    assert settings_of(results) == [NEAR_ONLY] * 4


def test_a_group_that_only_its_members_make_waits_for_no_other_rank():
    simulate("iommu-corrupt")

    def make():
        dist.new_group([0, 2], backend="nccl", use_local_synchronization=True)

    assert settings_of(job(3, backend="gloo", after=make)) == [OFF, {}, OFF]


@pytest.mark.parametrize(
    ("users", "expected"),
    [
        ({"NCCL_P2P_LEVEL": "NVL"}, {**NEAR_ONLY, "NCCL_P2P_LEVEL": "NVL"}),
        ({"NCCL_P2P_LEVEL": "0"}, {**NEAR_ONLY, "NCCL_P2P_LEVEL": "0"}),
        ({"NCCL_P2P_DISABLE": "0x1"}, {**OFF, "NCCL_P2P_DISABLE": "0x1"}),
        ({"NCCL_P2P_LEVEL": "SYS", "NCCL_WIN_ENABLE": "1"}, NEAR_ONLY),
        ({"NCCL_P2P_LEVEL": "3"}, NEAR_ONLY),
    ],
)
def test_a_users_setting_is_only_ever_tightened(users, expected):
    simulate(FAR_FAULT, **users)
    assert settings_of(job(3)) == [expected] * 3


def test_so_is_one_in_nccls_configuration_file():
    file = scratch() / "nccl.conf"
    file.write_text("# by the admin\nNCCL_P2P_LEVEL=NVL\n")
    simulate(FAR_FAULT, NCCL_CONF_FILE=str(file))
    assert settings_of(job(3)) == [{"NCCL_WIN_ENABLE": "0"}] * 3


def test_one_ranks_stricter_level_becomes_the_hosts():
    simulate(FAR_FAULT)

    def before(rank):
        torch.cuda.set_device(rank)
        os.environ.update({"NCCL_P2P_LEVEL": "NVL"} if rank == 1 else {})

    assert settings_of(job(3, before)) == [{**NEAR_ONLY, "NCCL_P2P_LEVEL": "NVL"}] * 3


def two_hosts(name):
    """Ranks 0 and 1 are on a faulty host, and 2 and 3 on a healthy one."""
    hosts = []
    for number, links in enumerate([[link(0, 1, fault="zeros")], []]):
        simulate(shipped(name, *links), TORCH_PEER_HOST_ID=f"host{number}")
        hosts.append(dict(os.environ))

    def before(rank):
        os.environ.update(hosts[rank // 2])
        torch.cuda.set_device(rank % 2)

    return before


def test_hosts_keep_their_own_levels_and_share_the_rest():
    elsewhere = {"NCCL_NVLS_ENABLE": "0", "NCCL_WIN_ENABLE": "0"}
    assert settings_of(job(4, two_hosts("hgx-h100"))) == [OFF_ON_A_SWITCH] * 2 + [elsewhere] * 2


def test_the_hosts_of_one_fabric_share_their_level():
    assert settings_of(job(4, two_hosts("gb200"))) == [OFF_ON_A_SWITCH] * 4


def test_where_cgroups_split_a_host_each_part_is_tested():
    parts = []
    for hidden in (2, 3), (0, 1):
        machine = healthy(4, link(2, 3, fault="zeros"), traits=dict.fromkeys(hidden, "hidden"))
        simulate(machine)
        parts.append(dict(os.environ))

    def before(rank):
        os.environ.update(parts[rank // 2])
        torch.cuda.set_device(rank % 2)

    assert settings_of(job(4, before)) == [OFF] * 4


def test_a_rank_without_the_variable_costs_the_timeout_once_and_a_warning():
    simulate("iommu-corrupt", TORCH_PEER_TIMEOUT="3")
    results = job(3, verify=[0, 2], after=dist.new_group)
    assert [found for found, _, _ in results] == [{}] * 3
    for rank in (0, 2):
        (warning,) = results[rank][2]
        assert "timed out after 3 s waiting for rank 1" in warning


def test_a_pair_that_cannot_be_tested_warns_and_sets_nothing():
    simulate(healthy(2, traits={1: "mps"}))
    for found, _, (warning,) in job(2):
        assert found == {}
        assert "MPS" in warning


def test_a_patch_that_comes_after_the_group_raises_on_a_faulty_machine_only():
    def patch_late():
        patch_torch(verify=True)

    simulate("hgx-h100")
    assert job(2, verify=[], after=patch_late) == [({}, [], [])] * 2
    simulate("iommu-corrupt")
    for error in job(2, verify=[], after=patch_late):
        assert "too late to keep NCCL off that pair" in error


def test_every_rank_raises_if_one_may_have_a_communicator():
    simulate("iommu-corrupt")

    def after():
        if dist.get_rank() == 1:
            dist.new_group([1], backend="nccl", use_local_synchronization=True)
        patch_torch(verify=True)
        dist.new_group(backend="nccl")

    for error in job(2, backend="gloo", verify=[], after=after):
        assert "rank 1 may have a communicator already" in error


def test_without_verify_a_known_fault_warns_and_the_ranks_do_not_meet():
    simulate("iommu-corrupt")
    forked(torch_peer.verify_peer_access)
    started = len(events("ipc_opened"))
    for found, _, (warning,) in job(2, before=lambda rank: patch_torch(), verify=[]):
        assert found == {}
        assert "torch-peer run" in warning
    assert len(events("ipc_opened")) == started


def test_a_call_of_torch_cuda_nccl_gets_the_setting_first():
    simulate("iommu-corrupt")
    patch_torch(verify=True)
    tensors = [torch.empty(4, device=device) for device in (0, 1)]
    with pytest.warns(torch_peer.PeerWarning), pytest.raises(RuntimeError, match="NCCL Error"):
        torch.cuda.nccl.all_reduce(tensors)  # which cannot start on the simulator
    assert settings() == OFF


@pytest.mark.parametrize(
    ("vendor", "backend", "expected"),
    [
        ("amd", "rccl_like", {"NCCL_P2P_LEVEL": "XGMI", "NCCL_WIN_ENABLE": "0"}),
        ("intel", "xccl_like", {"CCL_TOPO_P2P_ACCESS": "0"}),
    ],
)
def test_on_an_imitated_rocm_or_xpu_build(vendor, backend, expected):
    """Gloo stands in for the library, under a name like its own."""
    fast = [between((1, 2), kind="xgmi", count=1)] * (vendor == "amd")
    device_type = on(vendor, healthy(3, link(0, 1, fault="zeros"), *fast))
    getattr(torch, device_type).is_available = lambda: True
    dist.Backend.register_backend(backend, dist.ProcessGroupGloo, devices=["cpu"])
    assert settings_of(job(3, before=int, backend=backend)) == [expected] * 3
