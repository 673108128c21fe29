"""Children live exactly as long as their parent wants, and no longer than it does."""

import os
import select
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from spillover.hicache.store.secret import SECRET_VARIABLE
from spillover.options.access import KEY_VARIABLES
from spillover.process import children


@pytest.fixture
def spawn():
    """Starts Python code, and returns the child with its first line of output."""
    started = []

    def start(code, **kwargs):
        started.append(children.spawn([sys.executable, "-uc", code], output=subprocess.PIPE, **kwargs))
        return started[-1], started[-1].stdout.readline().decode().strip()

    yield start
    children.stop(started, grace_s=0)
    for child in started:
        child.stdout.close()


WAIT = "import signal; print('ready'); signal.pause()"


def test_a_child_ends_when_its_parent_is_killed(spawn):
    read_end, write_end = os.pipe()
    parent, _ = spawn(
        "import signal, subprocess, sys; from spillover.process import children\n"
        f"child = children.spawn([sys.executable, '-uc', {WAIT!r}], pass_fds=[{write_end}], output=subprocess.PIPE)\n"
        "print(child.stdout.readline()); signal.pause()",
        pass_fds=[write_end],
    )
    os.close(write_end)
    assert len(psutil.Process(parent.pid).children()) == 1
    parent.kill()
    # The pipe reads as ended only once both processes have let go of it.
    assert select.select([read_end], [], [], 60)[0] == [read_end]
    os.close(read_end)


def test_a_child_outlives_the_thread_that_started_it(spawn):
    started = []
    thread = threading.Thread(target=lambda: started.append(spawn(WAIT)[0]))
    thread.start()
    thread.join()
    spawn("print()")  # The kernel ends a thread a little after Python does.
    children.stop(started, grace_s=60)
    assert started[0].returncode == -signal.SIGTERM


def test_ctrl_c_at_the_terminal_does_not_reach_a_child(spawn):
    child, _ = spawn(WAIT)
    assert os.getsid(child.pid) == child.pid


def test_stop_kills_a_child_that_ignores_sigterm(spawn):
    stubborn, _ = spawn("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); " + WAIT)
    finished, _ = spawn("print()")
    finished.wait()
    children.stop([stubborn, finished], grace_s=0.05)
    assert (stubborn.returncode, finished.returncode) == (-signal.SIGKILL, 0)


def test_the_environment_is_added_to(spawn, monkeypatch):
    monkeypatch.setenv("OURS", "1")
    assert spawn("import os; print(os.environ['OURS'], os.environ['ADDED'])", env={"ADDED": "2"})[1] == "1 2"


def test_a_child_that_starts_before_the_options_are_read_inherits_no_key(spawn, monkeypatch):
    for name in [*KEY_VARIABLES.values(), SECRET_VARIABLE]:
        monkeypatch.setenv(name, "hidden")
    assert spawn("import os; print('hidden' in os.environ.values())")[1] == "False"


def test_a_failure_to_start_reaches_the_caller_and_the_next_start_works(spawn):
    with pytest.raises(ValueError, match="null byte"):
        children.spawn(["\0"])
    assert spawn("print('fine')")[1] == "fine"


def test_a_module_is_found_on_our_import_path_and_not_in_the_working_folder(tmp_path, monkeypatch):
    for folder, body in ("ours", "import sys; sys.exit(int(sys.argv[1]))"), ("working", ""):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "probe.py").write_text(body)
    monkeypatch.setattr(sys, "path", [*filter(None, sys.path), str(tmp_path / "ours")])
    monkeypatch.chdir(tmp_path / "working")
    assert children.spawn_module("probe", "7").wait() == 7
