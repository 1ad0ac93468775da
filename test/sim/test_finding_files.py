"""Which file a name stands for, and what becomes of one that cannot be read."""

import json
import os
import subprocess
import sys

import pytest
from toolkit import healthy, with_warnings

from _torch_peer.describe import machine_file
from _torch_peer.errors import DeadlineError, MachineFileError
from _torch_peer.sim import machines
from _torch_peer.support.deadline import Deadline


def read(name):
    return machine_file.read(str(name), Deadline(60))


@pytest.mark.parametrize("load", [read, machines.load])
def test_a_file_comes_before_the_shipped_machine_and_says_so(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gb200").write_text(json.dumps(healthy(2)))
    machine, notices = with_warnings(lambda: load("gb200"))
    assert len(machine.topology.devices) == 2
    assert len(notices) == 1
    assert "./gb200, and not the shipped machine" in notices[0]
    assert with_warnings(lambda: load("./gb200")) == (machine, [])


def test_a_folder_does_not_hide_a_shipped_machine_and_a_broken_link_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gb200").mkdir()
    machine, notices = with_warnings(lambda: read("gb200"))
    assert (len(machine.topology.devices), notices) == (4, [])
    (tmp_path / "mi210").symlink_to("gone")
    with pytest.raises(MachineFileError, match="cannot read 'mi210': No such file"):
        read("mi210")


def test_a_pipe_with_no_writer_is_given_up_by_name(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with pytest.raises(DeadlineError, match=r"pipe could not be read within 0\.2 s: it may be"):
        machine_file.read(str(pipe), Deadline(0.2))
    pipe.write_text("")  # lets the abandoned thread end


@pytest.mark.parametrize("make", [lambda path: None, os.mkdir, lambda path: path.write_text("{")])
def test_control_characters_in_a_path_are_shown_as_text(make, tmp_path):
    path = tmp_path / "a\x1b[2J\nb"
    make(path)
    with pytest.raises(MachineFileError) as caught:
        read(path)
    assert r"a\x1b[2J\nb" in str(caught.value)
    assert str(caught.value).isprintable()


def test_a_terminal_is_given_any_time_and_a_pipe_is_not():
    """Nothing has been written to either when the deadline passes, which is at once."""
    code = """if True:
        from _torch_peer.describe import machine_file
        from _torch_peer.support.deadline import Deadline
        print("ready", flush=True)
        print(len(machine_file.read_standard_input(Deadline(0)).topology.devices))
    """
    command = sys.executable, "-c", code
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, stdin=subprocess.PIPE, **pipes) as child:
        assert child.wait(60) == 1
        assert "standard input could not be read within 0 s" in child.stderr.read()

    keyboard, terminal = os.openpty()
    with subprocess.Popen(command, stdin=terminal, **pipes) as child:
        assert child.stdout.readline() == "ready\n"
        os.write(keyboard, json.dumps(healthy(2)).encode() + b"\n\x04")
        assert child.communicate(timeout=60) == ("2\n", "")
    os.close(keyboard)
    os.close(terminal)
