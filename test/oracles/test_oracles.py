"""Our answers beside those of real torch, the real Level Zero loader and dpctl."""

import itertools
import json
import os

import pytest
import torch
from toolkit import (
    SHIPPED_CUDA,
    forked,
    healthy,
    libraries,
    link,
    mig,
    mixed_models,
    one_way,
    python,
    run,
    shipped,
    simulate,
    simulated,
    with_fields,
)

import torch_peer

pytestmark = [simulated, pytest.mark.slow]

EXTRA = {"one-way": one_way(), "mixed": mixed_models(), "mig": mig()}


def torch_matrix():
    torch.cuda.init()
    devices = range(torch.cuda.device_count())
    return tuple(tuple(torch.cuda.can_device_access_peer(a, b) for b in devices) for a in devices)


def under(environment, function):
    """The function's result in a forked child that has these variables."""

    def child():
        os.environ.update(environment)
        return function()

    return forked(child)


@pytest.mark.parametrize("name", [*SHIPPED_CUDA, *EXTRA])
def test_every_pair_equals_torch_under_every_kind_of_mask(cuda_torch, name):
    uuids = [device["uuid"] for device in simulate(EXTRA.get(name, name))["devices"]]
    count = len(uuids)
    # Each mask, and how many GPUs it leaves.
    masks = {
        None: count,
        ",".join(map(str, range(count)[::-1])): count,
        ",".join(uuids[1:] + uuids[:1]): count,
        f"{uuids[2][:12]},{uuids[0][:12]}": 2,
        "2,0,99,1": 2,
        "1,-1,0": 1,
    }
    for (mask, visible), order in itertools.product(masks.items(), ["FASTEST_FIRST", "PCI_BUS_ID"]):
        environment = {"CUDA_DEVICE_ORDER": order}
        if mask is not None:
            environment["CUDA_VISIBLE_DEVICES"] = mask
        ours = under(environment, torch_peer.peer_access_matrix)
        assert ours == under(environment, torch_matrix), environment
        assert len(ours) == visible, environment


def test_torchs_fork_check_stays_true(cuda_torch):
    simulate(one_way())
    torch_peer.can_device_access_peer(0, 1)
    assert torch.cuda.is_initialized()
    assert forked(torch.cuda._is_in_bad_fork)


def test_torch_is_told_how_much_memory_is_free(cuda_torch):
    fields = {1: {"free_mib": 50}, 2: {"traits": ["full"]}, 3: {"free_mib": 40 << 10}}
    simulate(with_fields(healthy(4), fields))
    held = torch.empty(30 << 20, dtype=torch.uint8, device=1)
    assert [torch.cuda.mem_get_info(index) for index in range(4)] == [
        (16 << 30, 16 << 30),
        ((50 << 20) - held.nbytes, 16 << 30),
        (0, 16 << 30),
        (40 << 30, 40 << 30),
    ]
    assert torch.cuda.get_device_properties(3).total_memory == 40 << 30


@pytest.mark.parametrize("loader", ["system", "new"])
def test_the_real_level_zero_loader_gives_the_same_machine(system_loader, new_loader, loader):
    real = (system_loader if loader == "system" else new_loader).resolve()
    simulate(shipped("intel-max", link(0, 2, access=False), link(3, 1, fault="zeros")))
    code = f"""
        import torch_peer
        print(repr(torch_peer.topology("xpu").links()), torch_peer.topology("xpu").devices)
        result = torch_peer.verify_peer_access([f"xpu:{{n}}" for n in range(4)])
        print([(pair, result[pair].status) for pair in result if result[pair].status != "verified"])
        print("{real}" in open("/proc/self/maps").read())
    """
    variables = libraries(loader=real)
    variables["LD_LIBRARY_PATH"] += f":{real.parent}"  # for the C++ library that it was built with
    ours = torch_peer.topology("xpu")
    machine, verdicts, loaded = python(code, **variables).splitlines()
    assert machine == f"{ours.links()!r} {ours.devices}"
    assert verdicts == "[((0, 2), 'unsupported'), ((3, 1), 'corrupt')]"
    assert loaded == "True"


# In this SYCL release, the v1 adapter never reports atomics, and v2 transposes access.
@pytest.mark.parametrize(("value", "adapter"), [("access", "0"), ("atomics", "1")])
def test_dpctl_agrees_on_an_asymmetric_machine(dpctl_prefix, new_loader, value, adapter):
    simulate(one_way("xpu"))
    code = f"""if True:
        import dpctl, json
        question = "{value}_supported"
        gpus = dpctl.get_devices(backend="level_zero")
        print(json.dumps({{f"{{a.name[-1]}}{{b.name[-1]}}": a.can_access_peer(b, question)
                          for a in gpus for b in gpus if a != b}}))
    """
    environment = {**os.environ, **libraries(loader=new_loader.resolve())}
    environment["LD_LIBRARY_PATH"] += f":{new_loader.parent}:{dpctl_prefix}/lib"
    environment["SYCL_UR_USE_LEVEL_ZERO_V2"] = adapter
    theirs = json.loads(run(dpctl_prefix / "bin/python", "-c", code, env=environment).stdout)
    ask = torch_peer.can_device_access_peer
    if value == "atomics":
        ask = torch_peer.supports_peer_atomics
    ours = {f"{a}{b}": ask(f"xpu:{a}", b) for a, b in itertools.permutations(range(3), 2)}
    assert theirs == ours
    assert ours["01"]
    assert not ours["10"]
