"""The C++ core, driven by test/native/exercise.cpp, under the compiler's sanitizers."""

import os
import platform

import pytest
from toolkit import ROOT, as_amd, between, one_way, run, scratch, simulate, simulated

pytestmark = [simulated, pytest.mark.slow]


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_core_runs_clean(sanitizers):
    sources = [ROOT / "test/native/exercise.cpp"]
    for folder in ("", "nvidia", "amd", "intel"):
        sources += (ROOT / "csrc" / folder).glob("*.cpp")
    sources.remove(ROOT / "csrc/ops.cpp")  # it needs torch
    program = scratch() / "exercise"
    flags = ["-std=c++17", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    unit = program.with_suffix(".cpp")  # as in the build, since headers are most of the work
    unit.write_text("".join(f'#include "{source}"\n' for source in sorted(sources)))
    run("c++", *flags, unit, "-o", program, "-ldl", "-pthread")
    # Helpers never destroy their one module and kernel.
    (program.parent / "leaks").write_text("leak:zeModuleCreate\nleak:zeKernelCreate\n")
    os.environ["LSAN_OPTIONS"] = f"suppressions={program.parent}/leaks:print_suppressions=0"
    del os.environ["LD_PRELOAD"]  # a sanitizer must come first, and the core needs no runtime

    for vendor, device_type, start in [
        ("nvidia", "cuda", "cuInit"),
        ("amd", "cuda", "hipGetDeviceCount"),
        ("intel", "xpu", "zeInit"),
    ]:
        document = one_way(device_type, calls=[{"function": start, "error": 999, "times": 1}])
        fabric = {"cluster_uuid": "11111111-2222-3333-4444-555555555555", "clique_id": 1}
        document["devices"][0]["fabric"] = fabric
        if device_type == "xpu":
            document["links"].append(between((0, 1), kind="xelink", count=1))
        simulate(as_amd(document) if vendor == "amd" else document)
        # Older sanitizers cannot cope with the address randomisation of newer kernels.
        done = run("setarch", platform.machine(), "-R", program, vendor)
        assert (done.stdout, done.stderr) == ("done\n", "")
