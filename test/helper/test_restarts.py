"""A helper that is started again must not cost the others their time."""

import pytest
from toolkit import healthy, link, on, simulated

import torch_peer


@simulated
@pytest.mark.slow
def test_a_restart_after_a_stuck_compiler_leaves_time_to_find_corruption():
    stuck_compiler = {"function": "hiprtcComp*", "delay_ms": 600_000}
    # So the second GPU's compiler is still being waited for when the first GPU starts again.
    head_start = {"function": "hipMemcpy", "device": 1, "times": 1, "delay_ms": 300}
    on("amd", healthy(2, link(0, 1, fault="zeros"), calls=[stuck_compiler, head_start]))
    verdicts = torch_peer.verify_peer_access(["cuda:0", "cuda:1"], timeout=14)
    assert (verdicts[0, 1].status, verdicts[1, 0].status) == ("corrupt", "inconclusive")
