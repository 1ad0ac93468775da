import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from toolkit import ROOT, run

pytestmark = pytest.mark.packaging

# Under this, any attempt to fetch a torch of its own makes the build fail.
NO_TORCH = "torch<0"


@pytest.fixture
def checkout(tmp_path):
    """The tracked and the new files, as a git repository of their own."""
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in listed.splitlines():
        if (ROOT / name).exists():
            (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "checkout" / name)
    run("git", "init", cwd=tmp_path / "checkout")
    return commit(tmp_path / "checkout")


def commit(folder):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (("add", "."), (*identity, "commit", "-m", "Copy")):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture
def environment(tmp_path):
    """A new virtual environment that has this one's torch, but not its torch_peer."""
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    (packages,) = tmp_path.glob("venv/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return tmp_path / "venv/bin"


def without_a_second_torch(tmp_path):
    (tmp_path / "constraints").write_text(NO_TORCH)
    names = "PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"
    return {**os.environ, **dict.fromkeys(names, str(tmp_path / "constraints"))}


def check_installed(environment, tmp_path):
    assert "NV2" in run(environment / "torch-peer", "simulate", "dgx1-v100", cwd=tmp_path).stdout
    code = "import torch_peer; print(torch_peer.__file__)"
    assert str(environment.parent) in run(environment / "python", "-c", code, cwd=tmp_path).stdout


@pytest.mark.slow
def test_a_third_vendor_added_as_the_manual_says(checkout, environment, tmp_path):
    """It installs from git, so that way of installing is tested by the same build."""
    manual = (checkout / "docs/backends.md").read_text()
    for name, text in re.findall(r"<!-- file: (\S+) -->\n```\w+\n(.*?)```", manual, re.S):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text(text)
    listing = checkout / "_torch_peer/drivers/vendors/__init__.py"
    text = listing.read_text().replace("import os\n", "import os\nfrom .acme import Acme\n")
    listing.write_text(text.replace("Intel())", "Intel(), Acme())"))
    commit(checkout)
    command = "install", "--no-deps", "--ignore-installed", f"git+file://{checkout}"
    run(environment / "pip", *command, env=without_a_second_torch(tmp_path))
    shutil.rmtree(checkout)
    check_installed(environment, tmp_path)

    code = """if True:
        import torch_peer as p
        machine = p.topology("acme")
        assert machine == p.topology("acme", fork_safe=True) and len(machine.devices) == 3
        print(p.peer_access_matrix("acme")[0], machine.link(0, 1), p.supports_fabric("acme:0"))
        print(p.verify_peer_access(["acme:0", "acme:1"]))
    """
    on_intel = environment / "torch-peer", "simulate", "intel-max", "--", environment / "python"
    assert run(*on_intel, "-c", code, cwd=tmp_path).stdout == (
        "(False, True, False) Link(access=True, atomics=None, kind='unknown', count=None, "
        "pcie_path=None, reason=None, bandwidth=None) False\n"
        "<Verification: 1 inconclusive, 1 unsupported>\n"
    )


@pytest.fixture
def dist(checkout, tmp_path):
    """An sdist and the wheel that was built from it: CI's, if it has made them already."""
    if "TORCH_PEER_DIST" in os.environ:
        return Path(os.environ["TORCH_PEER_DIST"])
    variables = without_a_second_torch(tmp_path)
    variables["PATH"] = f"{os.path.dirname(sys.executable)}:{variables['PATH']}"
    variables.pop("VIRTUAL_ENV", None)
    run("python", "-m", "build", "--outdir", "dist", checkout, env=variables, cwd=tmp_path)
    shutil.rmtree(checkout)
    return tmp_path / "dist"


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist(dist, environment, tmp_path):
    (wheel,) = dist.glob("*-cp310-abi3-*.whl")
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        assert not [name for name in sdist.getnames() if name.endswith(".so")]
    with zipfile.ZipFile(wheel) as archive:
        assert "torch_peer/py.typed" in archive.namelist()
        archive.extractall(tmp_path / "unpacked")
    linked = run("readelf", "-d", *tmp_path.glob("unpacked/**/*.so")).stdout.splitlines()
    needed = " ".join(line for line in linked if "NEEDED" in line)
    assert "libtorch_cpu" in needed
    assert not [
        name for name in ("cuda", "nvidia", "hip", "libze", "sycl", "python") if name in needed
    ]
    run(environment / "pip", "install", "--no-deps", "--ignore-installed", wheel)
    check_installed(environment, tmp_path)

    # The install that docs/diagnosing.md gives for a host without torch.
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    pip = sys.executable, "-m", "pip", "--python", tmp_path / "bare/bin/python"
    run(*pip, "install", "--no-deps", wheel, "nvidia-ml-py")
    program = tmp_path / "bare/bin/torch-peer"
    done = run(program, "simulate", "dgx1-v100", "--", program, "--verify", cwd=tmp_path)
    assert "32 verified" in done.stdout
    assert "NV2" in done.stdout
    assert done.stderr == ""


def test_with_no_torch_the_build_asks_for_one(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    setuptools = os.path.dirname(os.path.dirname(importlib.util.find_spec("setuptools").origin))
    code = f"""if True:
        import sys
        sys.path += [{str(ROOT / "tools")!r}, {setuptools!r}]
        import build_backend
        print(build_backend.get_requires_for_build_wheel())
    """
    # Through a shell, so that its parent is not this interpreter, which has torch.
    done = run("sh", "-c", '"$0" -c "$1"; exit', tmp_path / "bare/bin/python", code, env={})
    assert done.stdout == "['torch>=2.10']\n"


@pytest.mark.slow
def test_no_compiler_gets_one_sentence(checkout):
    variables = {**os.environ, "CXX": "no-such-compiler"}
    done = run(sys.executable, "setup.py", "-q", "build_ext", cwd=checkout, env=variables, status=1)
    assert done.stderr.splitlines()[-1].startswith("torch_peer needs a C++ compiler")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("action", ["exec(open('setup.py').read())", "import torch_peer"])
@pytest.mark.parametrize(
    ("situation", "sentence"),
    [
        ("pass", "needs torch 2.10 or newer, and 2.9.1 is installed."),
        ("import setuptools; sys.platform = 'darwin'", "supports only Linux, and this is darwin."),
    ],
    ids=["old torch", "macOS"],
)
def test_what_is_unsupported_gets_one_sentence(action, situation, sentence):
    old_torch = "sys.modules['torch'] = types.SimpleNamespace(__version__='2.9.1')"
    code = f"import sys, types; {old_torch}; {situation}; {action}"
    assert run(sys.executable, "-c", code, cwd=ROOT, status=1).stderr.endswith(
        f"torch_peer {sentence}\n"
    )


@pytest.mark.slow
def test_an_unbuilt_checkout_says_how_to_build(checkout):
    done = subprocess.run([sys.executable, "-m", "torch_peer"], cwd=checkout, capture_output=True)
    assert b"is not built" in done.stderr
    assert b"pip install ." in done.stderr
