"""`run_trial` runs a new kind of trial, which fills in only what `Trial` requires."""

from toolkit import healthy, simulate, simulated

from _torch_peer.drivers.native import NativeBackend
from _torch_peer.drivers.vendors import Nvidia
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause
from _torch_peer.helper import worker
from _torch_peer.helper.procedure import Batch, Needs
from _torch_peer.helper.steps import Step
from _torch_peer.support.deadline import Deadline
from _torch_peer.trials.run import run_trial
from _torch_peer.trials.trial import Trial

pytestmark = simulated


class OwnersBufferSize(Trial):
    def needs(self):
        return Needs(buffer_sizes=[8192], engines=["copy"])

    def procedure(self, accessor, owner):
        asking = Step("asking for the buffer", (worker.buffer, (owner.buffer_id,)))
        (buffer,) = yield Batch(owner, [asking])
        yield buffer.size
        return True


def test_each_pair_gets_the_trials_result_or_the_reason_why_it_was_not_tried():
    simulate(healthy(4, traits={2: "busy", 3: "lost"}))
    backend = NativeBackend(Nvidia())
    first, second, busy, lost = (backend.key(index) for index in range(4))
    pairs = [(first, second), (first, first), (first, busy), (first, lost)]
    results = {}
    for news in run_trial(OwnersBufferSize(backend), pairs, {}, Request.within(Deadline(60))):
        results |= news
    assert results[first, second] == 8192
    assert results[first, first] == 8192
    assert results[first, busy].cause is Cause.OBSTRUCTED
    assert results[first, lost].cause is Cause.LOST_GPU
    assert "reset the GPU" in results[first, lost].advice
