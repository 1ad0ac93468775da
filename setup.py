"""Builds the core, the torch operator and the simulator's stand-in libraries."""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup

if sys.platform != "linux":
    sys.exit(f"torch_peer supports only Linux, and this is {sys.platform}.")

try:
    import torch
except ImportError:
    sys.exit("torch_peer needs torch 2.10 or newer to build: run 'pip install torch' first.")

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 10):
    sys.exit(f"torch_peer needs torch 2.10 or newer, and {torch.__version__} is installed.")

from torch.utils.cpp_extension import BuildExtension, CppExtension

CORE = "_C.abi3.so"
COMPILE = ["-O2", "-g0", "-fvisibility=hidden", "-fno-plt"]


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))


def without_torch(name: str, sources: list[str], soname: str, *flags: str) -> Extension:
    return Extension(
        name,
        sources,
        depends=files("**/*.h"),
        language="c++",
        py_limited_api=True,
        extra_compile_args=[*COMPILE, *flags],
        # -Bsymbolic: a stand-in must call its own functions, not a real library's of that name.
        extra_link_args=[f"-Wl,-soname,{soname},-Bsymbolic,--as-needed", "-ldl", "-pthread"],
    )


def stand_in(name: str, pattern: str, soname: str) -> Extension:
    sources = files(f"sim/{pattern}", "sim/machine.cpp", "sim/link_faults.cpp")
    return without_torch(f"torch_peer.sim.{name}", sources, soname)


class Build(BuildExtension):
    def run(self) -> None:
        compiler = os.environ.get("CXX", "c++").split()[0]
        if not shutil.which(compiler):
            sys.exit(
                f"torch_peer needs a C++ compiler to build, and '{compiler}' was not found: "
                "install g++ or set CXX."
            )
        super().run()
        # `python -m torch_peer` in a checkout imports the checkout, even after `pip install .`.
        with contextlib.suppress(OSError):
            self.copy_extensions_to_source()

    def build_extension(self, ext: Any) -> None:
        if ext.name == "torch_peer._ops":
            ext.extra_objects = [self.get_ext_fullpath("torch_peer._C")]
        super().build_extension(ext)


core = [path for path in files("*.cpp", "cuda/*.cpp", "xpu/*.cpp") if path != "csrc/ops.cpp"]

setup(
    ext_modules=[
        without_torch("torch_peer._C", core + files("python/*.cpp"), CORE),
        CppExtension(
            "torch_peer._ops",
            files("ops.cpp"),
            py_limited_api=True,
            extra_compile_args=[*COMPILE, "-DTORCH_TARGET_VERSION=0x020a000000000000"],
            extra_link_args=["-Wl,-rpath,$ORIGIN"],
        ),
        stand_in("_cuda", "cuda_*.cpp", "libcuda.so.1"),
        stand_in("_nvml", "nvml.cpp", "libnvidia-ml.so.1"),
        # No vendor soname: the real loader must be able to load it as a driver beside itself.
        stand_in("_level_zero", "ze_*.cpp", "libtorch_peer_level_zero.so"),
        without_torch(
            "torch_peer.sim._runtime",
            files("sim/runtime.cpp"),
            "libtorch_peer_runtime.so",
            "-fno-exceptions",
        ),
    ],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
