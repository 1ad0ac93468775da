"""Reports as people paste them: which part is replayed, and what is said of the rest."""

import itertools
import json
import re
import sys
import textwrap

import pytest
from toolkit import ROOT, between, healthy, link, run

from _torch_peer.describe import machine_file
from _torch_peer.sim import machines
from torch_peer import PeerError

CASES = ROOT / "test/cases"
TEMPLATE = next((ROOT / ".github/ISSUE_TEMPLATE").glob("*.md")).read_text()
MACHINE = machines.load(healthy(3, link(0, 1, fault="zeros")))
JSON = machine_file.dump(MACHINE)
TABLE = "\tGPU0\tGPU1\nGPU0\tX\tNV4\nGPU1\tNV4\tX\n"
COMMAND = sys.executable, "-c", "from _torch_peer.cli import main; exit(main())"


@pytest.fixture
def load(tmp_path, capsys):
    """A function from a file's text to its machine and its notes."""

    def load_text(text, encoding="utf-8"):
        (tmp_path / "report").write_bytes(text.encode(encoding))
        return machines.load(tmp_path / "report"), capsys.readouterr().err

    return load_text


def in_the_template(block):
    assert "```json\n" in TEMPLATE
    filled = TEMPLATE.replace("```json\n", f"```json\n{block}\n")
    return filled.replace("expect?**\n", "expect?**\nWrong sums on ranks {0, 1 \u2192 see below\n")


def as_a_log(text):
    return "".join(f"[pod/a] 12:00:{n} {line}\n" for n, line in enumerate(text.split("\n")))


@pytest.mark.parametrize(
    "text",
    [
        in_the_template(JSON),
        in_the_template(JSON) + TABLE,
        TABLE + in_the_template(JSON).replace("\n", "\r\n"),
        in_the_template(json.dumps(json.loads(JSON), sort_keys=True, indent=2)),
        in_the_template(JSON) + textwrap.indent(in_the_template(JSON), "> "),
        as_a_log(JSON),
        f"me@box:~$ torch-peer --format json {JSON}me@box:~$ ",
        f"{JSON}\n{TABLE}",
    ],
    ids=["fenced", "table", "crlf", "sorted", "quoted", "log", "prompt", "first"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_json_of_a_report_is_replayed_with_its_faults(load, text, encoding):
    machine, notes = load(text, encoding)
    assert machine == MACHINE
    assert machine.faults == {(0, 1): "zeros"}
    assert "any table around it is left out" in notes


@pytest.mark.parametrize(
    "text",
    [JSON.replace("\n  ", "\n\xa0 "), re.sub(r'"\w+"(?=:)', "\x1b[34;1m\\g<0>\x1b[0m", JSON)],
    ids=["web page", "jq"],
)
def test_json_that_was_copied_from_a_screen_is_read(load, text):
    assert load(text) == (MACHINE, "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"See:\n{JSON.replace('access', 'acess')}", r"at line 2: 'links\[0\].acess' is not a"),
        ("See:\n" + JSON.replace('"version": 2,', '"version": 2'), "line 5: .* not valid JSON"),
        (f"See:\n{JSON[:-50]}", "not valid JSON.*cut or wrapped"),
        (JSON[1:], "line 2: the machine file has lost its start"),
        (f"{JSON}\n{JSON.replace('zeros', 'hang')}", r"files at lines 1 and \d+ differ: keep one"),
        (JSON * 17, "more than 16 machine files"),
    ],
    ids=itertools.count(),
)
def test_a_wrong_machine_file_is_refused_though_a_table_is_beside_it(load, text, message):
    with pytest.raises(PeerError, match=message):
        load(f"{text}\n{TABLE}")


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("", "", r"'links\[0\].falt' is not a field: did you mean 'fault'"),
        ('"format"', '"fromat"', "format must be"),
        ('"Card"}\n', '"Card"},\n', "line [78]: the machine file is not valid JSON"),
    ],
)
def test_a_typo_is_named_though_the_description_has_a_table(load, right, wrong, message):
    with pytest.raises(PeerError, match=message):
        load((CASES / "typo-and-table.json").read_text().replace(right, wrong))


@pytest.mark.parametrize("remains", [JSON[-600:], JSON.replace('"', "\u201d")], ids=["cut", "word"])
def test_what_remains_of_a_machine_file_is_not_passed_over_in_silence(load, remains):
    machine, notes = load(f"{TABLE}{remains}")
    assert len(machine.topology.devices) == 2
    assert "looks like part of a machine file" in notes
    with pytest.raises(PeerError, match="looks like part of a machine file"):
        load(f"See:\n{remains}")


def test_a_table_in_the_json_of_a_log_is_read(load):
    assert load(json.dumps({"log": TABLE})) == load(TABLE)


def test_a_report_with_no_machine_says_what_it_needs(load):
    with pytest.raises(PeerError, match="neither the output of 'torch-peer --format json' nor"):
        load(TEMPLATE)


def test_a_byte_that_is_not_text_is_not_replaced_in_silence(load):
    for text in JSON, in_the_template(JSON).replace("\u2192", ""):
        with pytest.raises(PeerError, match="not text: save it as UTF-8"):
            load(text.replace("Test GPU", "Première"), "cp1252")


@pytest.mark.parametrize(
    ("unit", "times"), [("\n", 30 << 20), ("\r", 1 << 20), ("<br>", 1 << 20), ("GPU0 ", 2 << 20)]
)
def test_a_text_too_long_to_search_names_the_limit(load, unit, times):
    with pytest.raises(PeerError, match="limit of 100000 lines or 8 MiB"):
        load(unit * times + TABLE)


def test_more_nics_than_the_simulator_takes_name_the_limit():
    document = healthy(2)
    for index, device in enumerate(document["devices"]):
        device["nics"] = {f"nic{index}_{number}": "PIX" for number in range(257)}
    with pytest.raises(PeerError, match="514 different NICs, and the simulator's limit is 512"):
        machines.load(document)
    assert machine_file.parse(json.dumps(document).encode())  # as check --expect reads it


def replayed(path):
    done = run(*COMMAND, "simulate", str(path), "--", *COMMAND, "--format", "json")
    return machine_file.parse(done.stdout.encode()).topology, done.stderr


def test_amds_table_of_access_alone_gives_access_and_unknown_links():
    machine, notes = replayed(CASES / "rocm-access-alone.txt")
    links = machine.links()
    assert [pair for pair in links if links[pair].access] == [(0, 1), (1, 0)]
    assert {(link.kind, link.pcie_path) for link in links.values()} == {("unknown", None)}
    assert "the links are unknown" in notes


def test_places_that_a_file_does_not_know_stay_unknown_in_a_replay(tmp_path):
    addresses = ["0000:29:00.0", "0000:29:00.0", "0000:9a:00.0", "0000:9a:00.0"]
    document = {
        "format": "torch_peer.machine",
        "version": 1,
        "device_type": "xpu",
        "devices": [{"name": "Max", "pci_address": address} for address in addresses],
        "links": [
            between(range(4), access=True, kind="xelink", count=1, pcie_path=None),
            between((0, 1), kind="same_card", count=None),
            between((2, 3), kind="same_card", count=None),
        ],
    }
    (tmp_path / "v1.json").write_text(json.dumps(document))
    machine, _ = replayed(tmp_path / "v1.json")
    assert machine.devices == machines.load(document).topology.devices
    assert machine.link(0, 2).kind == "xelink"
    assert {link.pcie_path for link in machine.links().values()} == {None}


@pytest.mark.parametrize("name", ["a:b", "a;b", "$LIB"])
def test_a_temporary_folder_that_the_loader_cannot_search_is_named(name, tmp_path):
    (tmp_path / name).mkdir()
    done = run(*COMMAND, "simulate", "gb200", env={"TMPDIR": str(tmp_path / name)}, status=2)
    assert "has a meaning in LD_LIBRARY_PATH: set TMPDIR" in done.stderr
