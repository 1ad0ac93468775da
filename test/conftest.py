"""Runs each `simulated` test in a process of its own.

A driver starts once in a process, and the stand-ins must be in place before the process starts.
So a fork server starts with them, imports torch once, and forks a child for each test.
"""

import ast
import contextlib
import functools
import gc
import importlib.util
import marshal
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
import traceback
import types
from pathlib import Path
from unittest import mock

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

TIME_LIMIT = 240

MASKS = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HSA_ENABLE_IPC_MODE_LEGACY",
    "ZE_AFFINITY_MASK",
    "ZE_FLAT_DEVICE_HIERARCHY",
)
SETTINGS = (
    "TORCH_PEER_ALLOW_MPS",
    "TORCH_PEER_TIMEOUT",
    "TORCH_PEER_BACKEND",
    "TORCH_PEER_HOST_ID",
    "TORCH_PEER_PATCH",
    "PYTORCH_CUDA_ALLOC_CONF",
    "NO_COLOR",
    "NCCL_P2P_LEVEL",
    "NCCL_P2P_DISABLE",
)


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    from _torch_peer.sim.stand_ins import link_libraries

    context = multiprocessing.get_context("forkserver")
    of_support = ["unittest.mock", "torch_peer.sim", "_torch_peer.sim.machines"]
    context.set_forkserver_preload(["pytest", "expecttest", "torch._dynamo", *of_support])
    with mock.patch.dict(os.environ, link_libraries(tmp_path_factory.mktemp("lib"), os.environ)):
        for name in (*MASKS, *SETTINGS):
            os.environ.pop(name, None)
        multiprocessing.forkserver.ensure_running()
    return context


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("simulated"):
        return None
    context = pyfuncitem._request.getfixturevalue("fork_server")
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    with tempfile.TemporaryDirectory() as scratch:
        test = (compiled(str(pyfuncitem.path)), pyfuncitem.originalname, arguments, scratch)
        child = context.Process(target=run_test, args=test)
        child.start()
        try:
            child.join(TIME_LIMIT)
            status = child.exitcode
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        outcome, output = (Path(scratch, name) for name in ("outcome", "output"))
        print(output.read_text(errors="replace"))
        result = outcome.read_text() if outcome.exists() else f"the process ended with {status}"
    if result != "passed":
        pytest.fail(result, pytrace=False)
    return True


@functools.cache
def compiled(path):
    source = Path(path).read_bytes()
    tree = ast.parse(source, path)
    rewrite_asserts(tree, source, path)
    return marshal.dumps(compile(tree, path, "exec"))


def run_test(code, name, arguments, scratch):
    gc.freeze()  # or a collection visits, and so copies, all of torch
    os.setsid()
    output = os.open(Path(scratch, "output"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ["TEST_SCRATCH"] = scratch
    try:
        code = marshal.loads(code)
        path = code.co_filename
        module = sys.modules[Path(path).stem] = types.ModuleType(Path(path).stem)
        module.__file__ = path
        exec(code, module.__dict__)
        getattr(module, name)(**arguments)
        outcome = "passed"
    except BaseException:
        outcome = traceback.format_exc()
    Path(scratch, "outcome").write_text(outcome)
    sys.stdout.flush()
    os._exit(0)


def missing_oracle(reason):
    if os.environ.get("CI"):
        pytest.fail(f"missing oracle: {reason}", pytrace=False)
    pytest.skip(reason)


def fetched(name):
    from tools import oracles

    return oracles.find(name) or missing_oracle(f"run 'python -m tools.oracles {name}'")


@pytest.fixture
def cuda_torch():
    import torch

    if not torch.version.cuda:
        missing_oracle("needs a CUDA build of torch")


@pytest.fixture
def cuda13():
    return fetched("cuda13") / "nvidia/cu13"


@pytest.fixture
def cuda12():
    return fetched("cuda12") / "nvidia"


@pytest.fixture
def oldest_nvml():
    return fetched("oldest-nvml")


@pytest.fixture
def vllm():
    return fetched("vllm")


@pytest.fixture
def sglang_wheel():
    return next(fetched("sglang").glob("*.whl"))


@pytest.fixture
def frameworks():
    return fetched("frameworks")


@pytest.fixture
def dpctl_prefix():
    return fetched("dpctl")


@pytest.fixture
def new_loader():
    return fetched("level-zero") / "lib/libze_loader.so.1"


@pytest.fixture
def real_hip():
    return fetched("hip") / "lib"


@pytest.fixture
def hip_headers():
    triton = importlib.util.find_spec("triton") or missing_oracle("needs the package triton")
    return Path(triton.origin).parent / "backends/amd/include"


@pytest.fixture
def opencl_cpu():
    return fetched("opencl-cpu") / "lib"


@pytest.fixture
def spirv_tools():
    return system_file("bin/spirv-val", "spirv-tools").parent


def system_file(pattern, package):
    return next(Path("/usr").glob(pattern), None) or missing_oracle(f"needs the package {package}")


@pytest.fixture
def system_loader():
    return system_file("lib/*-linux-gnu/libze_loader.so.1", "libze1")


@pytest.fixture
def ze_headers():
    return system_file("include/level_zero", "libze-dev")


@pytest.fixture
def graphviz():
    return system_file("bin/dot", "graphviz")


ORACLES = {
    "cuda_torch",
    "cuda13",
    "cuda12",
    "oldest_nvml",
    "vllm",
    "sglang_wheel",
    "frameworks",
    "dpctl_prefix",
    "new_loader",
    "system_loader",
    "ze_headers",
    "graphviz",
    "real_hip",
    "hip_headers",
    "opencl_cpu",
    "spirv_tools",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if ORACLES.intersection(item.fixturenames):
            item.add_marker("oracle")
