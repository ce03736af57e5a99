"""One Ray node that talks to no one but its cluster, for tests and benchmarks.

`ray start` looks for the machine's address by way of a public DNS server, and its head asks the
cloud providers' metadata addresses. This does neither. Its processes end with it.
"""

import argparse
import signal

from gensocket._cluster.ray_setup import load_ray, without_extras


def _main() -> None:
    parser = argparse.ArgumentParser(description="Run one Ray node in the foreground.")
    role = parser.add_mutually_exclusive_group(required=True)
    role.add_argument("--port", type=int, help="be the head, on this port")
    role.add_argument("--address", help="join the head at this host:port")
    parser.add_argument("--node-ip-address", default="127.0.0.1")
    parser.add_argument("--node-name")
    parser.add_argument("--num-cpus", type=int, required=True)
    parser.add_argument("--temp-dir", required=True)
    arguments = parser.parse_args()

    load_ray(private=False)
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    is_head = arguments.address is None
    parameters = RayParams(
        gcs_address=arguments.address,
        gcs_server_port=arguments.port,
        node_ip_address=arguments.node_ip_address,
        node_name=arguments.node_name,
        num_cpus=arguments.num_cpus,
        num_gpus=0,
        object_store_memory=400_000_000,
        temp_dir=arguments.temp_dir,
        include_dashboard=False,
        _system_config={"enable_metrics_collection": False} if is_head else None,
    )
    with without_extras():
        node = Node(parameters, head=is_head)
    print(f"Ray runtime started at {node.gcs_address}.", flush=True)
    signal.pause()


if __name__ == "__main__":
    _main()
