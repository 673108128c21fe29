"""The shipped own-machines file, brought up by the real `ray up` from a laptop onto a head and a worker."""

import shutil
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from tests.checkout import ROOT
from tests.cluster.network import at_home
from tests.cluster.server import PAGE, events, tiers
from tests.deploy.hosts import HOME, KEY, USER, hosts
from tests.servers import eventually, require_module

pytestmark = [pytest.mark.ray, pytest.mark.slow]

CLUSTER_FILE = "deploy/ray/own-machines.yaml"
PATIENCE_S = 600

SMALL = {
    "page-size": PAGE,
    "max-total-tokens": 4096,
    "hicache-storage-backend-extra-config": {"global_segment_size": "128MiB"},
    "hicache-storage-prefetch-policy": "wait_complete",
    "router-policy": "round_robin",  # so that the test can tell where a request will go
    "attention-backend": "torch",  # or each host compiles the CPU kernels
}
PROMPT = list(range(3 * PAGE + 1))
LONG = {"prompt": PROMPT, "max_tokens": 1000, "temperature": 0, "ignore_eos": True}


class Deployment:
    """What a user does, on the laptop and as a client."""

    def __init__(self, laptop, head, worker, model):
        self.laptop, self.head, self.worker = laptop, head, worker
        checkout = laptop.home / "checkout"
        shutil.copytree(ROOT, checkout, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "site.env"))
        with edited(checkout / CLUSTER_FILE) as cluster:
            cluster["provider"] |= {"head_ip": head.address, "worker_ips": [worker.address]}
            cluster["auth"] = {"ssh_user": USER, "ssh_private_key": KEY}
        with edited(checkout / "deploy/spillover.yaml") as config:
            config |= {"model": str(model), **SMALL}
        # The packages are this environment's, and Spillover is the copy that `ray up` made.
        (checkout / "deploy/site.env").write_text(f"SPILLOVER_VENV='{sys.prefix}'\nPYTHONPATH={HOME}/spillover-src\n")

    def ray(self, command, arguments=""):
        return self.laptop.run(f"cd checkout && ray {command} {CLUSTER_FILE} {arguments}", PATIENCE_S)

    @contextmanager
    def up(self):
        output = self.ray("up --yes")
        assert "Traceback" not in output
        keys = dict(line.split("=") for line in (self.head.home / ".config/spillover/keys.env").read_text().split())
        assert not [key for key in keys.values() if key in output]
        self.store_secret = keys["SPILLOVER_STORE_SECRET"]
        self.url = f"http://{self.head.address}:30000"
        with (
            self._client(keys["SPILLOVER_API_KEY"]) as self.user,
            self._client(keys["SPILLOVER_ADMIN_API_KEY"]) as self.admin,
        ):
            yield

    def _client(self, key):
        headers = {"Authorization": f"Bearer {key}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE_S, trust_env=False)

    def ready_replicas(self):
        """Their ids, by the address of their host."""
        replicas = self.admin.get("/server_info").raise_for_status().json()["replicas"]
        return {replica["node"]: str(replica["id"]) for replica in replicas if replica["state"] == "ready"}

    def complete(self, **body):
        reply = self.user.post("/v1/completions", json={**LONG, **body}).raise_for_status()
        return reply.headers["x-spillover-replica"], reply.json()

    def aim_at(self, host):
        """Takes the other replica's turn, so that the next request goes to this host."""
        target = self.ready_replicas()[host.address]
        assert any(self.complete(prompt=[1], max_tokens=1)[0] != target for _ in range(2))
        return target

    def num_migrated(self):
        lines = self.user.get("/metrics").raise_for_status().text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith("spillover:num_migrated_requests_total")
        )


@contextmanager
def edited(path):
    content = yaml.safe_load(path.read_text())
    yield content
    path.write_text(yaml.safe_dump(content))


def running(host, program):
    return [command for command in host.processes() if program in command.split()[0]]


def check_the_layout(deployment):
    head, worker = deployment.head, deployment.worker
    eventually(lambda: deployment.ready_replicas().keys() == {head.address, worker.address}, PATIENCE_S)
    assert [len(running(host, "mooncake_master")) for host in (head, worker)] == [1, 0]
    assert [len(running(host, "mooncake_client")) for host in (head, worker)] == [1, 1]


def check_the_locks(deployment):
    head = deployment.head
    assert httpx.get(f"{deployment.url}/v1/models", trust_env=False).status_code == 401
    assert head.run("ss -Hltn sport = 8265").split()[3::5] == ["127.0.0.1:8265"]
    for host in (head, deployment.worker):
        assert not [command for command in host.processes() if deployment.store_secret in command]
        assert {"RAY_AUTH_MODE=token", "RAY_USAGE_STATS_ENABLED=0"} <= set(
            host.run("xargs -0n1 </proc/$(pgrep -x raylet)/environ").split()
        )


def check_a_hit_across_hosts(deployment, writer, reader):
    request = {"max_tokens": 8, "cache_salt": writer.name}
    target = deployment.aim_at(writer)
    replica, cold = deployment.complete(**request)
    assert (replica, tiers(cold)) == (target, {})
    deployment.admin.post("/flush_cache").raise_for_status()  # returns once the pages are in the store

    target = deployment.aim_at(reader)
    replica, warm = deployment.complete(**request)
    assert (replica, tiers(warm)) == (target, {"storage": 3 * PAGE})
    assert warm["choices"] == cold["choices"]


def check_a_stream_outlives_the_worker(deployment):
    _, undisturbed = deployment.complete()
    target = deployment.aim_at(deployment.worker)
    assert deployment.num_migrated() == 0

    with deployment.user.stream("POST", "/v1/completions", json={**LONG, "stream": True}) as stream:
        assert stream.headers["x-spillover-replica"] == target
        lines = stream.iter_lines()
        first = next(lines)
        deployment.worker.unplug()
        chunks = events([first, *lines])

    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == undisturbed["choices"][0]["text"]
    assert deployment.num_migrated() == 1


def check_that_nothing_is_left(deployment):
    head, worker = deployment.head, deployment.worker
    deployment.ray("exec", "'spillover stop --ray-address auto'")
    assert not running(head, "mooncake")
    assert not running(head, "Rank")
    deployment.ray("down --yes")
    worker.run("ray stop")  # as the docs say, since `ray down` does not visit workers
    with suppress(AssertionError):
        eventually(lambda: not head.processes() and not worker.processes(), timeout_s=120)
    assert (head.processes(), worker.processes()) == ([], [])


@pytest.mark.timeout(1800)
@at_home
def test_two_hosts_share_a_store_and_a_stream_outlives_one(tiny, tmp_path):
    require_module("mooncake")
    with hosts(tmp_path, "laptop", "head", "worker", visible=[tiny]) as (laptop, head, worker):
        deployment = Deployment(laptop, head, worker, tiny)
        with deployment.up():
            check_the_layout(deployment)
            check_the_locks(deployment)
            check_a_hit_across_hosts(deployment, writer=worker, reader=head)
            check_a_hit_across_hosts(deployment, writer=head, reader=worker)
            check_a_stream_outlives_the_worker(deployment)
            check_that_nothing_is_left(deployment)
