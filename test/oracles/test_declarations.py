"""Our hand-written declarations, and the simulator's, against the vendors' headers.

The checks are generated from our sources, so that no declaration can be left out.
"""

import re
import subprocess

import pytest
from toolkit import ROOT, run

from _torch_peer.drivers.vendors.nvidia import nvml

CSRC = ROOT / "csrc"


def checks_for(sources, vendor_headers, only=None):
    """C++ that includes our sources and then the vendor's, and compiles only if they agree."""
    text = "\n".join((CSRC / source).read_text() for source in sources).replace("\\\n", " ")
    vendor_name = r"\b(?:CU|CUDA|ZE|NVML)_[A-Z0-9_]+|"
    vendor_name += r"\b(?:cuda|hip)Error\w+|\bhip(?:Memcpy|DevP2P)\w+|\bnvmlGpuFabricInfo_v\d\b"
    constants = set(re.findall(rf"({vendor_name})(?: =|,) (?:0x)?\d", text))
    functions = set(re.findall(r"SIM_API [\w *]+ ((?:cu|ze|nvml|hip(?!rtc))\w+)\(", text))
    functions |= {f"{name}ProcAddrTable" for name in re.findall(r"SIM_EMPTY_TABLE\((ze\w+)", text)}
    functions = {name for name in functions if only is None or only(name)}

    ours = ["#define SIM_API", *(f'#include "{CSRC / source}"' for source in sources)]
    ours += [
        "namespace ours {",
        *(f"constexpr long k{n} = torch_peer::sim::{n};" for n in constants),
    ]
    ours += [*(f"using T{name} = decltype(torch_peer::sim::{name});" for name in functions), "}"]
    theirs = [f"#include <{header}>" for header in vendor_headers]
    theirs += [f'#include "{ROOT}/test/native/same_abi.h"']
    for table in re.findall(r"struct (ze_\w+_dditable_t) ", text):
        theirs.append(f"template <> constexpr bool is_prefix<torch_peer::sim::{table}*> = true;")
    theirs += [f"static_assert(ours::k{name} == long({name}));" for name in constants]
    theirs += [f"static_assert(same_abi<ours::T{name}, decltype({name})>);" for name in functions]
    for symbols, scope in re.findall(r"define (TORCH_PEER_(CUDA|HIP|ZE)_FUNCTIONS)", text):
        namespace = {"CUDA": "nvidia", "HIP": "amd", "ZE": "intel"}[scope]
        theirs += [
            f"namespace torch_peer::{namespace} {{",
            "#define CHECK(name, ...) static_assert(same_abi<int(__VA_ARGS__), decltype(::name)>);",
            f"{symbols}(CHECK) }}",
        ]
    for name, body in re.findall(
        r"^struct (?:alignas\(8\) )?((?:CU|ze_|nvml|cuda|hip)\w+) \{(.*?)\};", text, re.S | re.M
    ):
        theirs += layout_checks(f"torch_peer::sim::{name}", name, body)
    assert constants
    assert functions or "SIM_UNSUPPORTED" in text
    return "\n".join(ours + theirs)


def layout_checks(ours, theirs, body):
    fields = [f for f in re.findall(r"(\w+)(?:\[\w+\])?;", body) if not f.startswith("unused")]
    size = "<=" if "dditable" in theirs else "=="
    return [f"static_assert(sizeof({ours}) {size} sizeof(::{theirs}));"] + [
        f"static_assert(offsetof({ours}, {field}) == offsetof(::{theirs}, {field}) && "
        f"sizeof({ours}::{field}) == sizeof(::{theirs}::{field}));"
        for field in fields
    ]


def compile_errors(code, *folders):
    command = [
        "c++",
        "-std=c++17",
        "-w",
        "-fsyntax-only",
        *(f"-I{f}" for f in folders),
        "-xc++",
        "-",
    ]
    return subprocess.run(command, input=code, capture_output=True, text=True).stderr


def stand_in(pattern):
    return [str(path.relative_to(CSRC)) for path in sorted(CSRC.glob(f"sim/{pattern}"))]


@pytest.mark.parametrize("source", stand_in("cuda_*.cpp"))
def test_cuda_driver(cuda13, source):
    code = checks_for(["nvidia/api.h", "sim/cuda_api.h", source], ["cuda.h"])
    assert compile_errors(code, cuda13 / "include") == ""


@pytest.mark.parametrize("source", stand_in("hip_*.cpp"))
def test_hip(hip_headers, source):
    code = checks_for(["amd/api.h", source], ["hip/hip_runtime_api.h"])
    code += (
        "\nstatic_assert(torch_peer::amd::kLazyEnablePeerAccess == hipIpcMemLazyEnablePeerAccess);"
    )
    code += "\nstatic_assert(torch_peer::amd::kPortable == hipHostMallocPortable);"
    # Without the overloads that the header adds for C++.
    settings = "#define __HIP_PLATFORM_AMD__\n#define __HIP_DISABLE_CPP_FUNCTIONS__\n"
    assert compile_errors(settings + code, hip_headers) == ""


@pytest.mark.parametrize("source", stand_in("nvml*.cpp"))
def test_nvml(cuda13, source):
    code = checks_for(["sim/nvml_api.h", source], ["nvml.h"])
    assert compile_errors(code, cuda13 / "include") == ""


@pytest.mark.parametrize("version", [12, 13])
def test_cuda_runtime(cuda12, cuda13, version):
    of_12 = {"cudaGetDeviceProperties_v2", "cudaStreamGetCaptureInfo_v2", "cudaGetDriverEntryPoint"}
    code = checks_for(
        ["sim/runtime_api.h", "sim/runtime.cpp"],
        ["cuda_runtime_api.h"],
        only=lambda name: (name in of_12) == (version == 12),
    )
    body = (CSRC / "sim/runtime_api.h").read_text().split("struct DeviceProperties {")[1]
    ours = f"torch_peer::sim::DeviceProperties{version}"
    code += "\n".join(["", *layout_checks(ours, "cudaDeviceProp", body.split("};")[0])])
    folders = cuda12.glob("*/include") if version == 12 else [cuda13 / "include"]
    assert compile_errors(code, *folders) == ""


@pytest.mark.parametrize("source", stand_in("ze_*.cpp"))
def test_level_zero(ze_headers, source):
    code = checks_for(
        ["intel/api.h", "sim/ze_api.h", source], ["ze_ddi.h", "zes_ddi.h", "zet_ddi.h"]
    )
    assert compile_errors(code, ze_headers) == ""


@pytest.mark.parametrize(
    "wrong",
    ["int(int*, int)", "int(long*, int, int)", "int(int*, long, int)", "int(long, int, int)"],
)
def test_the_signature_check_can_fail(cuda13, wrong):
    code = f"""#include <cuda.h>
        #include "{ROOT}/test/native/same_abi.h"
        static_assert(same_abi<{wrong}, decltype(cuDeviceCanAccessPeer)>);"""
    assert "static assertion failed" in compile_errors(code, cuda13 / "include")


def test_the_nvml_constants_that_python_spells_out(cuda13):
    names = {
        "NVML_NVLINK_MAX_LINKS": nvml.MAX_LINKS,
        "NVML_FI_DEV_NVLINK_GET_STATE": nvml.FIELD_LINK_STATE,
        "NVML_FI_DEV_NVLINK_GET_SPEED": nvml.FIELD_LINK_SPEED,
        "NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON": nvml.FIELD_COMMON_SPEED,
        "NVML_NVLINK_STATE_ACTIVE": nvml.ACTIVE,
        "NVML_NVLINK_STATE_SLEEP": nvml.ASLEEP,
        "NVML_P2P_CAPS_INDEX_READ": nvml.READ,
        "NVML_P2P_CAPS_INDEX_WRITE": nvml.WRITE,
        "NVML_P2P_CAPS_INDEX_NVLINK": nvml.NVLINK,
        "NVML_P2P_STATUS_OK": nvml.STATUS_OK,
        "NVML_P2P_STATUS_NOT_SUPPORTED": nvml.STATUS_NOT_SUPPORTED,
        "NVML_NVLINK_DEVICE_TYPE_GPU": nvml.REMOTE_GPU,
        "NVML_NVLINK_DEVICE_TYPE_SWITCH": nvml.REMOTE_SWITCH,
        "NVML_NVLINK_DEVICE_TYPE_UNKNOWN": nvml.REMOTE_UNKNOWN,
        "NVML_GPU_FABRIC_STATE_COMPLETED": nvml.FABRIC_COMPLETED,
        "nvmlGpuFabricInfo_v2": nvml.FABRIC_INFO_V2,
    }
    counters = """NVLINK_REPLAY_ERROR_COUNT_TOTAL NVLINK_ERROR_DL_REPLAY
        NVLINK_RECOVERY_ERROR_COUNT_TOTAL NVLINK_ERROR_DL_RECOVERY NVLINK_COUNT_LINK_RECOVERY_EVENTS
        NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL NVLINK_CRC_DATA_ERROR_COUNT_TOTAL NVLINK_ERROR_DL_CRC
        PCIE_REPLAY_COUNTER"""
    fields = [field for whole, each, _ in nvml.COUNTERS.values() for field in whole + each]
    names |= {f"NVML_FI_DEV_{n}": field for n, field in zip(counters.split(), fields, strict=True)}
    code = "".join(f"static_assert({name} == {value});\n" for name, value in names.items())
    assert compile_errors(f"#include <nvml.h>\n{code}", cuda13 / "include") == ""


@pytest.mark.parametrize("architecture", ["sm_50", "sm_70", "sm_90", "sm_100", "sm_120"])
def test_ptxas_assembles_the_kernel(cuda12, cuda13, architecture, tmp_path):
    ptx = re.search(r'R"ptx\((.*)\)ptx"', (CSRC / "nvidia/copy_kernel.h").read_text(), re.S)[1]
    (tmp_path / "kernel.ptx").write_text(ptx)
    ptxas = (cuda12 / "cuda_nvcc" if architecture in ("sm_50", "sm_70") else cuda13) / "bin/ptxas"
    run(ptxas, f"-arch={architecture}", "kernel.ptx", "-o", "kernel.cubin", cwd=tmp_path)
    assert b".text.copy_words" in (tmp_path / "kernel.cubin").read_bytes()
