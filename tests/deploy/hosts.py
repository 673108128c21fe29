"""Test hosts: each has network, PID, mount and hostname namespaces, a home, a /tmp and an sshd of its own.

They hang on a bridge in the caller's network namespace, which must be a private one (`at_home`), so no route leads
out. A host's first process waits on a pipe from the test, and the kernel kills all the others when it ends: however
the test ends, nothing outlives it. Commands see only their own host's processes, which makes `ray stop` safe there.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.servers import require

USER = "tester"
HOME = "/run/home"
KEY = "/run/common/key"

_NETWORK = "10.213.0."
OWN_ADDRESS = f"{_NETWORK}1"  # the test's, on the bridge
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NAMESPACES = ("--net", "--pid", "--mount", "--uts")
_PROGRAMS = ("cc", "ip", "nsenter", "rsync", "ssh", "ssh-keygen", "sshd", "unshare", "uptime")
_STAY_HOME = (
    "LD_PRELOAD=/run/common/stay_home.so",
    "RAY_USAGE_STATS_ENABLED=0",
    "RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:0/",
    "HF_HUB_OFFLINE=1",
)
_LOGIN = (f"HOME={HOME}", f"USER={USER}", "LANG=C.UTF-8", f"PATH={sys.prefix}/bin:{_SYSTEM_PATH}")

# Its arguments are the host's name, its folder, the network's folder, and the paths under /tmp that it may still see.
_BOOT = f"""
set -eu
name=$1 own=$2 common=$3; shift 3
echo "$name" >/proc/sys/kernel/hostname
mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
mkdir {HOME} /run/sshd /run/common /run/outer
mount --bind "$own/home" {HOME}
mount --bind "$common" /run/common
for file in passwd hosts resolv.conf; do mount --bind "$common/$file" "/etc/$file"; done
mount --rbind /tmp /run/outer
mount --bind "$own/tmp" /tmp
for path; do mkdir -p "$path"; mount --rbind "/run/outer/${{path#/tmp/}}" "$path"; done
ip link set lo up
"$(command -v sshd)" -f /run/common/sshd_config -E /tmp/sshd.log
echo booted
read -r
"""


class Host:
    def __init__(self, name, address, folder):
        self.name, self.address = name, address
        self.folder = folder / name
        self.home, self.tmp = self.folder / "home", self.folder / "tmp"

    def run(self, command, timeout_s=120):
        """Runs a shell command, which must succeed, and returns its output."""
        log = self.folder / "command.log"  # A pipe would stay open in whatever the command leaves running.
        argv = ["nsenter", f"--target={self._init.pid}", *_NAMESPACES, "env", "-i", *_STAY_HOME, *_LOGIN]
        argv += ["bash", "-c", f"cd && {command}"]
        print(f"{time.strftime('%X')} {self.name}$ {command}")
        with log.open("wb") as output:
            try:
                status = subprocess.call(
                    argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=timeout_s
                )
            except subprocess.TimeoutExpired:
                status = f"no end after {timeout_s} s"
        text = log.read_text(errors="replace")
        assert status == 0, f"{self.name}: {command}: {status}\n{text[-8000:]}"
        return text

    def processes(self):
        """The command lines of what runs here, apart from the first process and sshd."""
        found = []
        for process in self._init.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if not process.name().startswith("sshd") and (argv := process.cmdline()):
                    found.append(" ".join(argv).strip())
        return found

    def unplug(self):
        """Packets to and from the host vanish, and neither side is told."""
        _ip(f"link set dev {self.name} nomaster")

    def plug_in(self):
        _ip(f"link set dev {self.name} master switch up")

    @contextmanager
    def _running(self, common, visible):
        self.tmp.mkdir(parents=True)
        self.home.mkdir()
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds' metadata addresses
        argv = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc", "bash", "-c", _BOOT, "boot"]
        argv += [self.name, self.folder, common, *visible]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        # Leaving closes the pipe and waits, and the first process ends only once all the others have.
        with subprocess.Popen(argv, env={"PATH": _SYSTEM_PATH}, text=True, **pipes) as boot:
            said = boot.stdout.readline()
            require(said == "booted\n", f"cannot make a test host: {said}")
            [self._init] = psutil.Process(boot.pid).children()
            _ip(f"link add name {self.name} type veth peer name eth0 netns {self._init.pid}")
            self.plug_in()
            self.run(f"ip address add {self.address}/24 dev eth0 && ip link set eth0 up")
            yield self


@contextmanager
def hosts(folder, *names, visible=()):
    """Hosts that admit `USER` with `KEY`, and share this machine's files outside /tmp.

    `visible` names folders that they need even if those lie under /tmp.
    """
    for program in _PROGRAMS:
        require(shutil.which(program, path=_SYSTEM_PATH), f"{program} is not installed; .ci/run names the packages")
    assert not os.path.samefile("/proc/thread-self/ns/net", "/proc/self/ns/net"), "the test must be `at_home`"

    addresses = {name: f"{_NETWORK}{number}" for number, name in enumerate(names, start=2)}
    common = folder / "common"
    _write_common_files(common, addresses)
    under_tmp = [path for path in (sys.prefix, sys.base_prefix, *visible) if Path(path).is_relative_to("/tmp")]

    # Without an address of its own, a bridge borrows a port's, and changes it when that host is unplugged.
    _ip("link add switch address 02:00:00:00:00:01 up type bridge")
    _ip(f"address add {OWN_ADDRESS}/24 dev switch")
    with ExitStack() as stack:
        made = [Host(name, address, folder) for name, address in addresses.items()]
        yield [stack.enter_context(host._running(common, under_tmp)) for host in made]


def _write_common_files(common, addresses):
    common.mkdir()
    source = Path(__file__).with_name("stay_home.c")
    _call("cc", "-shared", "-fPIC", f'-DNETWORK="{_NETWORK}"', "-o", common / "stay_home.so", source)
    for key in ("key", "host_key"):
        _call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", common / key)
    files = {
        "passwd": [f"{USER}:*:0:0::{HOME}:/bin/bash", "sshd:*:65534:65534::/run/sshd:/bin/false"],
        "hosts": ["127.0.0.1 localhost", *(f"{address} {name}" for name, address in addresses.items())],
        "resolv.conf": ["nameserver 127.0.0.1"],
        "sshd_config": [
            "HostKey /run/common/host_key",
            f"AuthorizedKeysFile {KEY}.pub",
            "AuthenticationMethods publickey",
            "StrictModes no",
            f"SetEnv {' '.join(_STAY_HOME)}",
        ],
    }
    for name, lines in files.items():
        (common / name).write_text("\n".join([*lines, ""]))


def _ip(arguments):
    _call("ip", *arguments.split())


def _call(*argv):
    subprocess.run(argv, env={**os.environ, "PATH": _SYSTEM_PATH}, check=True, timeout=60)
