"""Our answers are torch's own, on any machine and under any mask."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import ORDERS, on_machine, quick, random_machines
from toolkit import simulated

import torch_peer


@simulated
def test_we_equal_torch(cuda_torch):
    def compare():
        devices = range(torch.cuda.device_count())
        ours = [list(row) for row in torch_peer.peer_access_matrix()]
        theirs = []
        for device in devices:
            theirs.append([torch.cuda.can_device_access_peer(device, peer) for peer in devices])
        assert ours == theirs

    @quick
    @given(random_machines(), ORDERS, st.data())
    def check(document, order, data):
        indices = [str(index) for index in range(len(document["devices"]))]
        uuid_prefixes = [device["uuid"][:9] for device in document["devices"]]
        names = data.draw(st.sampled_from([indices, uuid_prefixes]))
        visible = data.draw(st.lists(st.sampled_from(names), min_size=1, unique=True))
        mask = ",".join(visible)
        on_machine(document, compare, CUDA_VISIBLE_DEVICES=mask, CUDA_DEVICE_ORDER=order)

    check()
