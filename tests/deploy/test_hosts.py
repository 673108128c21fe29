"""The test hosts keep their promises: no way out, no process left, and no fault but the one asked for."""

import socket

import psutil
import pytest

from tests.cluster.network import at_home
from tests.deploy.hosts import OWN_ADDRESS, hosts
from tests.servers import eventually


@at_home
def test_a_host_has_a_route_to_its_own_network_alone(tmp_path):
    with hosts(tmp_path, "alone") as [host]:
        [route] = host.run("ip route").splitlines()
        assert route.split()[0] == host.address.rpartition(".")[0] + ".0/24"


@at_home
def test_unplugging_a_host_leaves_the_other_in_touch_with_the_test(tmp_path):
    with hosts(tmp_path, "left", "right") as pair, socket.create_server((OWN_ADDRESS, 0)) as listener:
        knock = f"exec 3<>/dev/tcp/{OWN_ADDRESS}/{listener.getsockname()[1]} && echo connected"
        for staying, leaving in pair, pair[::-1]:
            staying.run(knock)  # It now remembers the bridge's hardware address.
            leaving.unplug()
            assert staying.run(knock, timeout_s=10) == "connected\n"
            leaving.plug_in()


@at_home
def test_a_daemon_ends_with_a_test_that_fails(tmp_path):
    started = []

    def failing_test():
        with hosts(tmp_path, "alone") as [host]:
            host.run("trap '' TERM HUP && setsid --fork sleep 600")
            eventually(lambda: "sleep 600" in host.processes())
            started.extend(set(psutil.Process().children(recursive=True)) - before)
            raise ZeroDivisionError

    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(ZeroDivisionError):
        failing_test()
    assert started
    assert not [process for process in started if process.is_running()]
