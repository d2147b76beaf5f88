"""Compiling a program for an H100 with no card, and reading what it would do. Nothing is run."""

import re

import jax
from jax.experimental import topologies

# The figures of XLA's specification of an H100 SXM.
CARD = """
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 memory_bandwidth: 3352320000000 device_memory_size: 84942979072
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100 80GB HBM3"
"""
LAUNCH_NOTHING = {"parameter", "get-tuple-element", "tuple", "constant", "bitcast", "opt-barrier"}


def lowered(function, *arguments):
    jax.devices()  # This loads the plugin.
    (card,) = topologies.get_topology_desc("h100", "cuda", target_config=CARD, topology="1x1x1").devices
    sharding = jax.sharding.SingleDeviceSharding(card)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments)
    return jax.jit(function).lower(*shapes)


def callbacks(source):
    return re.findall(r"custom_call @(\w*callback\w*)", source)


def products_in_tf32(source):
    """The products of float32 in a lowered program that do not ask for full precision."""
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", source)
    return [product for product in products if "f32>" in product and "HIGHEST" not in product]


def launches(compiled):
    """Fusions, copies and custom calls, times the loops' counts. A loop of unknown length, or a branch, counts once."""
    bodies = {}
    for line in compiled.splitlines():
        if head := re.match(r"(ENTRY )?%([\w.\-]+) .*\{$", line):
            body = bodies["ENTRY" if head[1] else head[2]] = []
        elif instruction := re.match(r"\s+(?:ROOT )?%[\w.\-]+ = .*?[\]})] ([a-z\-]+)\(", line):
            body.append((instruction[1], line))

    def count(kind, line):
        if kind not in ("while", "call"):
            return kind not in LAUNCH_NOTHING
        trips = re.search(r'known_trip_count":\{"n":"(\d+)', line)
        body = bodies[re.search(r"(?:body|to_apply)=%([\w.\-]+)", line)[1]]
        return int(trips[1] if trips else 1) * sum(count(*each) for each in body)

    return sum(count(*each) for each in bodies["ENTRY"])
