"""A real Ray cluster of several nodes on this machine's loopback, for a test that has no route out.

It lives in a process of its own, which runs this file: Ray reads its switches when it is imported.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.cluster.server import _alive


class RayCluster:
    def __init__(self, env, head_cpus):
        self._env, self._head_cpus = os.environ | env, head_cpus
        self._seen = set()

    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, "-m", __name__], env=self._env, **pipes)
        self.head = self.add_node(self._head_cpus)
        return self

    def __exit__(self, *_):
        self.processes()
        self._process.kill()
        _signal(self._seen, signal.SIGKILL)
        self._process.communicate()

    def add_node(self, num_cpus):
        """Returns its `id`, its `raylet`'s process id and the cluster's `address`."""
        return self._call("add_node", num_cpus)

    def drain(self, node):
        """As a cloud's notice of preemption would."""
        self._call("drain", node["id"])

    def live_nodes(self):
        """As the fleet sees them: whether each is the head, and whether it is draining, by id."""
        return self._call("live_nodes")

    def hold_a_cpu(self):
        """As other work would."""
        self._call("hold_a_cpu")

    def release_the_cpu(self):
        self._call("release_the_cpu")

    def groups(self):
        """The states of the deployment's placement groups."""
        return sorted(self._call("groups"))

    def processes(self, node=None):
        """Those that live, on one node or on any. Orphans are found if an earlier call saw them."""
        self._seen.update(psutil.Process(self._process.pid).children(recursive=True))
        if node:
            raylet = psutil.Process(node["raylet"])
            return [raylet, *raylet.children(recursive=True)]
        return list(filter(_alive, self._seen))

    def named(self, *names, node=None):
        """The processes with one of these in their command line."""

        def matches(process):
            with suppress(psutil.Error):
                return any(name in " ".join(process.cmdline()) for name in names)

        return list(filter(matches, self.processes(node)))

    def signal(self, node, number):
        _signal(self.processes(node), number)

    def _call(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class _Inside:
    def __init__(self):
        import ray.cluster_utils

        self._ray, self._cluster = ray, ray.cluster_utils.Cluster()

    def add_node(self, num_cpus):
        small = {"include_dashboard": False, "object_store_memory": 80 * 2**20}
        node = self._cluster.add_node(num_cpus=num_cpus, node_ip_address="127.0.0.1", **small)
        if not self._ray.is_initialized():
            self._ray.init(self._cluster.address, log_to_driver=False)
        raylet = node.all_processes["raylet"][0].process.pid
        return {"id": node.node_id, "raylet": raylet, "address": self._cluster.address}

    def drain(self, node_id):
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

        self._cluster.head_node.get_gcs_client().drain_node(node_id, DRAIN_NODE_REASON_PREEMPTION, "a test", 0)

    def live_nodes(self):
        from spillover.cluster.launch.ray.nodes import live_nodes

        return {node.id: [node.is_head, node.is_draining] for node in live_nodes().values()}

    def hold_a_cpu(self):
        self._held = self._ray.util.placement_group([{"CPU": 1}])
        assert self._held.wait(60)

    def release_the_cpu(self):
        self._ray.util.remove_placement_group(self._held)

    def groups(self):
        table = self._ray.util.placement_group_table().values()
        return [entry["state"] for entry in table if entry["name"] and entry["state"] != "REMOVED"]


if __name__ == "__main__":
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        inside = _Inside()
        for line in sys.stdin:
            method, *args = json.loads(line)
            print(json.dumps(getattr(inside, method)(*args)), file=answers, flush=True)
