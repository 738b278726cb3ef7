"""A Ray cluster on loopback, as a process: a head with no card, and a node for each CONFORMANCE_SIM in its arguments.

It prints its address, and then obeys its input: `kill N` ends a node, and `hold N` takes that node's cards.
"""

import os
import sys
from unittest import mock

import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from backends.sim.config import parse
from conformance.system.programs import short_path
from conformance.system.workers import NO_CARDS, without_api_server

folder, *machines = sys.argv[1:]
common = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
os.environ["RAY_TMPDIR"] = short_path(folder)
cluster = Cluster()
with without_api_server():
    cluster.add_node(**common, resources=NO_CARDS, include_dashboard=False)
nodes = []
for number, machine in enumerate(machines):
    own = {"CONFORMANCE_SIM": machine, "CONFORMANCE_LEASE_DIR": f"{folder}/leases{number}", "TMPDIR": folder}
    with mock.patch.dict(os.environ, own):
        nodes.append(cluster.add_node(**common, resources=NO_CARDS | {"SIM": parse(machine).cards}))
ray.init(cluster.address)
print("ready", cluster.address, flush=True)


@ray.remote(num_cpus=0, resources={"SIM": 1})
class Engine:
    def ready(self):
        pass


for command, number in map(str.split, sys.stdin):
    node = nodes[int(number)]
    if command == "kill":
        cluster.remove_node(node, allow_graceful=False)
    elif command == "hold":
        engine = Engine.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.node_id, False)).remote()
        ray.get(engine.ready.remote())
    print("ready", ray.available_resources().get("SIM", 0), flush=True)
ray.shutdown()
cluster.shutdown()
