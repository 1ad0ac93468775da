"""torch-peer run."""

import os
import signal
import subprocess
import sys

import pytest
from toolkit import VENDORS, as_amd, healthy, link, run, scratch, shipped, simulate, simulated

pytestmark = simulated

RUN = os.path.join(os.path.dirname(sys.executable), "torch-peer"), "run"

MOVE = """
import torch
sent = torch.arange(1.0, 9.0)
print(torch.equal(sent.to("cuda:0").to("cuda:1").cpu(), sent))
"""


def run_env(*options):
    """The variables that it sets, and its lines."""
    done = run(*RUN, *options, "--", "env")
    found = dict(line.split("=", 1) for line in done.stdout.splitlines() if "=" in line)
    ours = ("NCCL_", "CCL_", "TORCH_PEER_PATCH")
    changed = {n: v for n, v in found.items() if n.startswith(ours) and os.environ.get(n) != v}
    return changed, done.stderr.splitlines()


@pytest.mark.slow
@pytest.mark.peer_machine("iommu-corrupt")
def test_a_script_is_wrong_without_it_and_right_with_it(cuda_torch):
    assert run(sys.executable, "-c", MOVE).stdout == "False\n"
    assert run(*RUN, "--", sys.executable, "-c", MOVE).stdout == "True\n"


def test_a_healthy_machine_gets_only_the_patch():
    simulate("dgx1-v100")
    assert run_env() == (
        {"TORCH_PEER_PATCH": "verify"},
        [
            "torch-peer: SIMULATED: 8 cuda devices, 32 of 32 pairs verified",
            "torch-peer: running with TORCH_PEER_PATCH=verify",
        ],
    )


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_faulty_machine_gets_its_librarys_setting_without_torch(vendor):
    machine = healthy(
        3, link(2, 0, fault="zeros"), device_type="xpu" if vendor == "intel" else "cuda"
    )
    simulate(as_amd(machine) if vendor == "amd" else machine, PYTHONPROFILEIMPORTTIME="1")
    changed, lines = run_env()
    nccl = {"NCCL_P2P_DISABLE": "1", "NCCL_WIN_ENABLE": "0"}
    library = {"CCL_TOPO_P2P_ACCESS": "0"} if vendor == "intel" else nccl
    assert changed == {**library, "TORCH_PEER_PATCH": "verify"}
    assert "5 of 6 pairs verified; faulty: 2->0" in lines[-2]
    assert not any(line.endswith("| torch") for line in lines)


def test_a_stricter_setting_stays():
    simulate(shipped("pcie-8gpu", link(0, 2, fault="zeros")), NCCL_P2P_LEVEL="LOC")
    assert run_env()[0] == {"NCCL_WIN_ENABLE": "0", "TORCH_PEER_PATCH": "verify"}


def test_pairs_that_hang_are_kept_off_by_the_timeout():
    simulate("acs-hang")
    assert run_env("--timeout", "10")[0]["NCCL_P2P_DISABLE"] == "1"


@pytest.mark.parametrize(
    ("machine", "why"),
    [
        (healthy(2, calls=[{"function": "cuInit", "delay_ms": 600_000}]), "did not start"),
        (healthy(2, calls=[{"function": "cuInit", "error": 803}]), "DRIVER_MISMATCH"),
        (healthy(2, traits={0: "hidden", 1: "hidden"}), "no accelerator"),
        (healthy(2, traits={1: "full"}), "memory is full"),
    ],
)
def test_the_command_runs_even_if_nothing_can_be_tested(machine, why):
    simulate(machine)
    changed, lines = run_env("--timeout", "3")
    assert changed == {"TORCH_PEER_PATCH": "verify"}
    assert why in lines[0]


def test_it_becomes_the_command():
    simulate(healthy(2))
    script = 'echo $$ "$1"; cat; exit 7'
    command = *RUN, "--", "sh", "-c", script, "sh", "-- $(text) *"
    job = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert job.communicate("input")[0] == f"{job.pid} -- $(text) *\ninput"
    assert job.returncode == 7
    run(*RUN, "--", "sh", "-c", "kill -PIPE $$", status=-signal.SIGPIPE)


def test_a_command_that_cannot_run_is_refused_before_any_test():
    simulate(healthy(2))
    assert "was not found" in run(*RUN, "--", "no-such-program", status=127).stderr
    assert "is no program" in run(*RUN, "--", str(scratch()), status=126).stderr
    assert "after '--'" in run(*RUN, "python", status=2).stderr
    assert not os.path.exists(os.environ["TORCH_PEER_CACHE_DIR"])
