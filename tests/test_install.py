"""Installed outside the checkout, Spillover is one top-level name, and serves."""

import json
import os
import shutil
import site
import socket
import subprocess
import sys
import time
import venv
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from spillover import __version__
from spillover.process import children
from tests.checkout import ROOT
from tests.models import tiny_model
from tests.servers import require

pytestmark = pytest.mark.slow

OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def run(*argv, cwd=None):
    result = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """The tracked files as they are now, links included."""
    require((ROOT / ".git").exists(), "needs a git checkout, to know which files ship")
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        copy = tmp_path / "source" / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # Deleted, but not yet committed.
            shutil.copy(ROOT / name, copy, follow_symlinks=False)
    return tmp_path / "source"


def wheel(source):
    """By way of the source release, so that one is checked too."""
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return str(next(source.glob("dist/*.whl")))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in ["init"], ["add", "--all"], [*identity, "commit", "--message", "All"]:
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


def borrowing_venv(folder):
    """Returns its site-packages. It sees our packages, but not their .pth files, and so not an editable install."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return packages


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_ready(client, server, log):
    while server.poll() is None:
        with suppress(httpx.TransportError):
            if client.get("/ready").is_success:
                return
        time.sleep(0.2)
    pytest.fail(f"the server exited:\n{log.read_text()}")


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_is_one_name_and_serves(package, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    packages, scripts = borrowing_venv(tmp_path / "venv"), tmp_path / "venv" / "bin"
    run(scripts / "python", "-m", "pip", "install", "--ignore-installed", *OFFLINE, package(source))
    shutil.rmtree(source)

    assert set(os.listdir(packages)) == {"borrowed.pth", "spillover", f"spillover-{__version__}.dist-info"}
    assert (packages / "spillover" / "py.typed").exists()
    assert (packages / "spillover/cluster/grpc/v1/inference.proto").exists()
    found = run(scripts / "python", "-c", "import spillover.kernels.reference as module; print(module.__file__)")
    assert Path(found.strip()).resolve().is_relative_to(packages.resolve())

    model, port, log = tiny_model(tmp_path / "model"), free_port(), tmp_path / "log"
    argv = [scripts / "spillover", "serve", model, "--port", port, "--device", "cpu", "--max-total-tokens", 1024]
    argv += ["--hicache-storage-backend-extra-config", json.dumps({"path": str(tmp_path / "store")})]
    with log.open("wb") as output:
        server = children.spawn(list(map(str, argv)), output=output)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client:
            wait_until_ready(client, server, log)
            request = {"model": str(model), "prompt": "Hello", "max_tokens": 3, "ignore_eos": True}
            assert client.post("/v1/completions", json=request).json()["usage"]["completion_tokens"] == 3
    finally:
        children.stop([server], grace_s=30)
