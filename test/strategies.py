"""Settings and generators for the property tests, which are seeded."""

import itertools
import json

from hypothesis import settings
from hypothesis import strategies as st
from toolkit import between, forked, link, machine, simulate

quick = settings(derandomize=True, database=None, deadline=None, max_examples=30)
thorough = settings(quick, max_examples=400)

ORDERS = st.sampled_from(["FASTEST_FIRST", "PCI_BUS_ID"])

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=4,
)


@st.composite
def random_machines(draw, device_type="cuda"):
    """A machine file of two to six GPUs, with any links between them."""
    count = draw(st.integers(2, 6))
    links = []
    for a, b in itertools.combinations(range(count), 2):
        fast = "nvlink" if device_type == "cuda" else "xelink"
        kind = draw(st.sampled_from(["pcie", fast]))
        bonded = draw(st.sampled_from([None, 1, 4])) if kind == fast else None
        path = draw(st.sampled_from(["PIX", "PXB", "PHB", "NODE", "SYS"]))
        links.append(between((a, b), kind=kind, count=bonded, pcie_path=path))
        for pair in ((a, b), (b, a)):
            refusal = draw(st.sampled_from([None, "chipset", "disabled", "unsupported"]))
            access = draw(st.booleans())
            atomics = draw(st.booleans())
            links.append(link(*pair, access=access, atomics=atomics, refusal=refusal))
    document = machine(count, *links, device_type=device_type)
    for device, bus in zip(document["devices"], draw(st.permutations(range(count))), strict=True):
        device.update(
            pci_address=f"0000:{bus:02x}:00.0", name=draw(st.text('aé "\\\n', max_size=5))
        )
    return document


def on_machine(document, function, **environment):
    """What the function returns there. A driver starts once in a process, so it is forked."""

    def in_child():
        simulate(document, **environment)
        return function()

    return forked(in_child)


@st.composite
def mutations(draw, original):
    """The file with some bytes replaced, or with one JSON value replaced or removed."""
    if draw(st.booleans()):
        start = draw(st.integers(0, len(original)))
        inserted = draw(st.binary(max_size=4))
        end = start + draw(st.integers(0, 9))
        return original[:start] + inserted + original[end:]

    document = node = json.loads(original)
    while True:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        key = draw(st.sampled_from(keys))
        has_children = isinstance(node[key], (dict, list)) and node[key]
        if not has_children or draw(st.integers(0, 3)) == 3:
            break
        node = node[key]
    node[key] = draw(JSON_VALUES)
    if draw(st.integers(0, 3)) == 3:
        del node[key]
    return json.dumps(document).encode()
