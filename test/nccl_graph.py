"""Prints, as JSON, what NCCL's own graph code makes of this machine.

A communicator cannot start on the simulator, so this calls the library's private functions, which
its symbol table still lists. Their signatures are those of the pinned release.
"""

import ctypes
import itertools
import json
import os
import re
import subprocess
import sys
import xml.etree.ElementTree as xml
from ctypes import byref, c_int, c_uint64, c_void_p
from pathlib import Path

NVSWITCH_CLASS = "0x068000"


def private_functions(path):
    """Returns `call(name, *arguments)`, which calls any function in the library's symbol table."""
    library = ctypes.CDLL(path)
    table = subprocess.check_output(["nm", "--demangle", "--defined-only", path], text=True)
    listed = re.findall(r"^(\w+) [tTW] (nccl\w+)(?:\(.*\))?$", table, re.M)
    offsets = {name: int(offset, 16) for offset, name in listed}
    base = ctypes.cast(library.ncclGetVersion, c_void_p).value - offsets["ncclGetVersion"]

    def call(name, *arguments):
        function = ctypes.CFUNCTYPE(c_int)(base + offsets[name])
        function.argtypes = None
        assert function(*arguments) == 0, f"{name} failed:\n{Path('log').read_text()[-600:]}"

    return call


def loaded(call, text):
    """NCCL's tree: its counts of used and available nodes, and then room for them."""
    tree = ctypes.create_string_buffer(16 << 20)
    ctypes.cast(tree, ctypes.POINTER(c_int))[1] = 512
    Path("tree.xml").write_text(text)
    call("ncclTopoGetXmlFromFile", b"tree.xml", tree, 1)
    return tree


def detect(call, addresses, nics):
    """The XML tree that NCCL builds of these GPUs and NICs."""
    tree = loaded(call, '<system version="1">\n</system>\n')
    node = c_void_p()
    for address in addresses:
        call("ncclTopoFillGpu", tree, address.encode(), byref(node))
    for nic in nics:
        card = os.path.realpath(f"/sys/class/infiniband/{nic}/device").encode()
        call("ncclTopoFillNet", tree, b"net", card, nic.encode(), byref(node), None)
    call("ncclTopoDumpXmlToFile", b"tree.xml", tree)
    return xml.parse("tree.xml").getroot()


def compute_paths(call, root, gpus, nics):
    """NCCL's graph of the machine. It also prints the paths to the log."""
    # What a communicator and a network plug-in would add.
    for rank, gpu in enumerate(gpus):
        gpu.attrib.update(rank=str(rank), gdr="1")
    for net in root.iter("net"):
        net.attrib.update(dev=str(nics.index(net.get("name"))), speed="200000", gdr="1")
    system = c_void_p()
    host = c_uint64(int(root.find("cpu").get("host_hash"), 16))
    text = xml.tostring(root, "unicode").replace(" />", "/>")
    call("ncclTopoGetSystemFromXml", loaded(call, text), byref(system), host)
    call("ncclTopoComputePaths", system, None)
    call("ncclTopoPrintPaths", system)
    return system


def count_nvlinks(gpu, attribute, value):
    links = [link for link in gpu.iter("nvlink") if link.get(attribute) == value]
    return sum(int(link.get("count")) for link in links)


def check_pair(call, system, gpus, addresses, a, b):
    """The two ranks, their access, their NVLinks, and the route of NCCL's peer access, if any."""
    uses, via, access = c_int(), c_int(), c_int()
    call("ncclTopoCheckP2p", None, system, a, b, byref(uses), None, byref(via), byref(access))
    direct = count_nvlinks(gpus[a], "target", addresses[b])
    switched = min(count_nvlinks(gpus[end], "tclass", NVSWITCH_CLASS) for end in (a, b))
    route = None
    if uses.value:
        route = [a, b] if via.value < 0 else [a, via.value, b]
    return [a, b, bool(access.value), direct or switched or None, route]


def logged_paths(addresses, nics):
    """For each GPU's rank and each NIC's name, the kind of its path to every GPU."""
    gpu_ids = [int(re.sub("[:.]", "", address), 16) for address in addresses]
    paths = {}
    for kind, name, line in re.findall(r"(NET|GPU)/0-(\w+) :(.*)", Path("log").read_text()):
        found = {int(gpu, 16): path for gpu, path in re.findall(r"GPU/0-(\w+) \(\S+/(\w+)\)", line)}
        start = nics[int(name, 16)] if kind == "NET" else gpu_ids.index(int(name, 16))
        paths[start] = [found.get(gpu_id) for gpu_id in gpu_ids]
    return paths


def main(library, *addresses):
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="GRAPH", NCCL_DEBUG_FILE="log")
    # Or it would reroute the paths to NICs, through the CPU or through another GPU.
    os.environ.update(NCCL_NET_GDR_LEVEL="SYS", NCCL_PXN_DISABLE="1")
    call = private_functions(library)
    nics = sorted(os.listdir("/sys/class/infiniband"))
    root = detect(call, addresses, nics)
    gpus = [root.find(f".//pci[@busid='{address}']/gpu") for address in addresses]
    system = compute_paths(call, root, gpus, nics)

    pairs = []
    for a, b in itertools.permutations(range(len(gpus)), 2):
        pairs.append(check_pair(call, system, gpus, addresses, a, b))
    print(json.dumps({"pairs": pairs, "paths": logged_paths(addresses, nics)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
