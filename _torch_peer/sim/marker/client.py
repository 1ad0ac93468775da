"""In the pytest that the user started: hands a test over, and reports what came back."""

import builtins
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import redirect_stderr, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pytest

from _torch_peer.describe.machine_file import Machine
from _torch_peer.errors import PeerError
from _torch_peer.sim import launch, machines, stand_ins
from _torch_peer.sim.marker import Job
from _torch_peer.sim.marker.server import mark_of, names_of

# With this process's path, which `python -m pytest` and `pytest` set differently.
_START = """import sys; sys.path[:] = {path!r}
import pytest
from _torch_peer.sim.marker.server import Server
sys.exit(pytest.main(plugins=[Server({socket})]))"""


class Client:
    NAME = "peer_machine_client"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._folder = tempfile.TemporaryDirectory(prefix="torch-peer-", ignore_cleanup_errors=True)
        self._libraries = stand_ins.link_libraries(Path(self._folder.name), os.environ)
        self._log = Path(self._folder.name, "log")
        self._server: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run(self, item: pytest.Item, mark: pytest.Mark, nextitem: pytest.Item | None) -> None:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports: list[pytest.TestReport] = []
        call = pytest.CallInfo.from_call(
            lambda: self._run_elsewhere(item, mark, reports), "call", reraise=KeyboardInterrupt
        )
        if call.excinfo:
            has_called = any(report.when == "call" for report in reports)
            call.when = "teardown" if has_called else "call"
            reports.append(pytest.TestReport.from_item_and_call(item, call))
        # An unmarked test before this one may have left its module's fixtures for it to end.
        runner: Any = self._config.pluginmanager.get_plugin("runner")
        teardown = pytest.CallInfo.from_call(
            lambda: runner.pytest_runtest_teardown(item, nextitem), "teardown"
        )
        if teardown.excinfo or reports[-1].when != "teardown":
            reports.append(pytest.TestReport.from_item_and_call(item, teardown))
        if self._config.getoption("capture", None) == "no":
            print(reports[-1].capstdout, end="")
            print(reports[-1].capstderr, end="", file=sys.stderr)
        for report in reports:
            report.nodeid = item.nodeid
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def pytest_unconfigure(self) -> None:
        self._stop_server()
        self._folder.cleanup()

    def _run_elsewhere(
        self, item: pytest.Item, mark: pytest.Mark, reports: list[pytest.TestReport]
    ) -> None:
        with tempfile.TemporaryDirectory(dir=self._folder.name, ignore_cleanup_errors=True) as name:
            environment, problem = {**os.environ, **self._libraries}, None
            try:
                with redirect_stderr(io.StringIO()) as assumed:
                    environment |= launch.machine_variables(Path(name), _machine_of(item, mark))
            except (PeerError, TypeError) as error:
                problem = f"{mark.name}: {error}"
            results = Path(name, "results")
            results.touch()
            test = str(item.path), names_of(item), mark_of(item)
            job = Job(*test, environment, problem, str(results), "torch" in sys.modules)
            earlier_output = self._log.stat().st_size if self._server else 0
            status = self._await(job)
            for kind, value in _unpickled(results.read_bytes()):
                self._take(item, kind, value, reports)
        for report in reports if assumed.getvalue() else ():
            report.sections.append(("Assumed about the pasted machine", assumed.getvalue()))
        if not reports or reports[-1].when != "teardown":
            self._stop_server()  # its capture files may hold this test's output
            ending = (
                f"was killed by signal {-status} ({signal.strsignal(-status)})"
                if status < 0
                else f"exited with {status}"
            )
            output = self._log.read_bytes()[earlier_output:][-20_000:].decode(errors="replace")
            pytest.fail(f"the test's process {ending}\n{output}", pytrace=False)

    def _take(
        self, item: pytest.Item, kind: str, value: Any, reports: list[pytest.TestReport]
    ) -> None:
        hook = self._config.hook
        if kind == "report":
            reports.append(hook.pytest_report_from_serializable(config=self._config, data=value))
        elif kind == "warning":
            text, category_name, filename, line = value
            # Any other class may not be importable here, or where xdist reports it.
            category = getattr(builtins, category_name, Warning)
            text = text if category.__name__ == category_name else f"{category_name}: {text}"
            message = warnings.WarningMessage(text, category, filename, line)
            fields = {"warning_message": message, "when": "runtest", "location": None}
            hook.pytest_warning_recorded.call_historic(kwargs={**fields, "nodeid": item.nodeid})
        elif kind == "exit":
            item.session.shouldstop = value
            pytest.skip(f"it ended the run: {value}")
        else:
            is_skipped, reason = value
            pytest.skip(reason) if is_skipped else pytest.fail(reason, pytrace=False)

    def _await(self, job: Job) -> int:
        """Returns the exit status of the test's process."""
        process, server = self._server = self._server or self._start_server(job)
        group, stays = process.pid, False
        try:
            server.send(job)
            group, is_forked = server.recv()
            status: int = server.recv() if is_forked else process.wait()
            stays = is_forked
            return status
        except (EOFError, OSError):
            return process.wait()
        finally:
            _kill_group(group)  # with whatever the test has left running
            if not stays:
                self._stop_server()

    def _start_server(self, first: Job) -> tuple["subprocess.Popen[bytes]", Connection]:
        """With the first test's machine, in case it uses a driver before it can fork."""
        ours, theirs = socket.socketpair()
        ours.setblocking(True)
        theirs.setblocking(True)
        started = self._config.invocation_params
        options = [f"--basetemp={self._folder.name}/tmp"]
        options += ["--capture=fd"] if self._config.getoption("capture", None) else []
        end = started.args.index("--") if "--" in started.args else len(started.args)
        code = _START.format(path=sys.path, socket=theirs.fileno())
        with theirs, open(self._log, "wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", code, *started.args[:end], *options, *started.args[end:]],
                cwd=started.dir,
                env=first.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return process, Connection(ours.detach())

    def _stop_server(self) -> None:
        if self._server:
            (process, connection), self._server = self._server, None
            connection.close()
            _kill_group(process.pid)
            process.wait()


def _machine_of(item: pytest.Item, mark: pytest.Mark) -> Machine:
    given = [*mark.args, *mark.kwargs.values()]
    if len(given) != 1 or mark.kwargs.keys() - {"machine"}:
        raise TypeError("it takes one argument: a shipped name, a path or a dict")
    machine = given[0]
    if isinstance(machine, (str, os.PathLike)) and machine not in machines.shipped_names():
        folders = item.path.parent, item.config.rootpath
        machine = next((f / machine for f in folders if os.path.exists(f / machine)), machine)
    return machines.load(machine)


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _unpickled(data: bytes) -> Iterator[Any]:
    stream = io.BytesIO(data)
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)
