"""Judges whether a node is healthy, for the command `torch-peer check`.

First the facts are gathered, under one deadline:

    examine.py      describes, tests and measures the node, and returns an `Examination`
    readings.py     what it reads besides: error counters, switch links, cards off the bus

Then `judge.py` asks each of these for its findings. None of them asks a driver:

    lost.py         GPUs that have stopped responding
    transfers.py    pairs that failed the transfer test, or missed it
    speeds.py       slow pairs and rising error counters, under --measure
    description.py  links, PCIe widths and fabrics, as the driver describes them
    expected.py     differences from a known-good node, under --expect
    nccl.py         values of NCCL's variables that NCCL ignores

To add a finding:

1. Give its code a severity in `SEVERITIES`, in findings.py.
2. Yield a `Finding` with that code from `findings` in the module above that fits. If it needs a
   new fact from the driver, read that in readings.py. For a state that only one vendor's GPUs
   have, put the code and a remedy in that vendor's `Trait` instead.
3. Add its row to docs/checking.md, and a machine that has it to test/health/test_check.py.

`torch-peer --verify` and `--measure` use an examination too, and these two say what follows:

    way_forward.py  what a user without root can do on a faulty node
    replay.py       the results as a machine file, which the simulator can replay
"""
