"""The SPIR-V kernel, through Khronos's tools and Intel's OpenCL runtime for CPUs."""

import os
import re
import struct
import sys

import pytest
from toolkit import ROOT, run

SOURCE = ROOT / "csrc/intel/copy_kernel.spvasm"

EXECUTE = """
import ctypes, os, sys
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

cl, code, error = ctypes.CDLL(sys.argv[1]), open(sys.argv[2], "rb").read(), c_int()

def call(name, *arguments):
    assert getattr(cl, name)(*arguments) == 0, name

def create(name, *arguments):
    getattr(cl, name).restype = c_void_p
    handle = c_void_p(getattr(cl, name)(*arguments, byref(error)))
    assert error.value == 0, (name, error)
    return handle

platform, device = c_void_p(), c_void_p()
call("clGetPlatformIDs", 1, byref(platform), None)
call("clGetDeviceIDs", platform, c_uint64(2), 1, byref(device), None)
context = create("clCreateContext", None, 1, byref(device), None, None)
queue = create("clCreateCommandQueueWithProperties", context, device, None)
program = create("clCreateProgramWithIL", context, code, c_size_t(len(code)))
call("clBuildProgram", program, 1, byref(device), b"", None, None)
kernel = create("clCreateKernel", program, b"copy_words")
for words in (1, 255, 256, 257, 16384):
    items = -(-words // 256) * 256
    size, copy_host_memory = 4 * items + 4, c_uint64(1 | 32)
    before, sent = os.urandom(size), os.urandom(size)
    shape = context, copy_host_memory, c_size_t(size)
    buffers = [create("clCreateBuffer", *shape, data) for data in (before, sent)]
    for index, value in enumerate([*buffers, c_uint(words)]):
        call("clSetKernelArg", kernel, index, c_size_t(ctypes.sizeof(value)), byref(value))
    sizes = byref(c_size_t(items)), byref(c_size_t(256))
    call("clEnqueueNDRangeKernel", queue, kernel, 1, None, *sizes, 0, None, None)
    after = ctypes.create_string_buffer(size)
    whole = c_size_t(0), c_size_t(size)
    call("clEnqueueReadBuffer", queue, buffers[0], 1, *whole, after, 0, None, None)
    print(after.raw == sent[: 4 * words] + before[4 * words :], end=" ")
"""


def shipped_module():
    words = re.findall(r"0x\w{8}", SOURCE.with_suffix(".h").read_text())
    return struct.pack(f"<{len(words)}I", *(int(word, 16) for word in words))


def assemble(spirv_tools, text, path):
    run(spirv_tools / "spirv-as", "--target-env", "spv1.0", "-", "-o", path, input=text)
    return path.read_bytes()


def test_the_module_is_valid_and_is_its_source_assembled(spirv_tools, tmp_path):
    assembled = assemble(spirv_tools, SOURCE.read_text(), tmp_path / "fresh.spv")
    generator = slice(8, 12)  # the assembler's own version
    shipped = shipped_module()
    assert assembled.replace(assembled[generator], shipped[generator], 1) == shipped
    (tmp_path / "shipped.spv").write_bytes(shipped)
    run(spirv_tools / "spirv-val", "--target-env", "opencl1.2", tmp_path / "shipped.spv")


@pytest.mark.slow
@pytest.mark.parametrize("is_mutant", [False, True])
def test_intels_cpu_runtime_executes_it(spirv_tools, opencl_cpu, tmp_path, is_mutant):
    module = tmp_path / "kernel.spv"
    module.write_bytes(shipped_module())
    if is_mutant:
        assemble(spirv_tools, SOURCE.read_text().replace("OpULessThan", "OpULessThanEqual"), module)
    variables = {
        "LD_LIBRARY_PATH": str(opencl_cpu),
        "OCL_ICD_FILENAMES": f"{opencl_cpu}/libintelocl.so",
    }
    command = sys.executable, "-c", EXECUTE, opencl_cpu / "libOpenCL.so.1", module
    right = [not is_mutant or words % 256 == 0 for words in (1, 255, 256, 257, 16384)]
    assert run(*command, env=os.environ | variables).stdout.split() == list(map(str, right))
