"""Compiles exported programs for devices that are not here, and checks that they work in place.

python -m devices.compile FOLDER v4 v5e v6e [--spread]    # with jax[tpu]
python -m devices.compile FOLDER h100                     # with jax[cuda13]
"""

import argparse
import concurrent.futures
import itertools
import json
import os
import pathlib
import sys
from typing import Any

# Set before libtpu loads, these keep it from asking a cloud metadata server where it is.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["TPU_ACCELERATOR_TYPE"] = "v5litepod-4"
os.environ["TPU_WORKER_HOSTNAMES"] = "localhost"
os.environ["TPU_LOG_DIR"] = "disabled"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # Tuning would need the card.

from jax.experimental import topologies

from devices import backend, hlo, peers

MAX_PADDING = 0.05
NEVER_ON_CHIP = 2**27
"""With this many frames, no array of the buffer fits in a TPU's on-chip memory."""
TPUS = {"v4": "v4:2x2x1", "v5e": "v5e:2x2", "v6e": "v6e:2x2"}
H100 = """
platform_name: "CUDA"
runtime_version { major: 13 }
dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 85899345920  memory_bandwidth: 3352000000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


def describe(target: str) -> Any:
    if target == "h100":
        topology = topologies.get_topology_desc(
            target, "cuda", target_config=H100, topology="1x1x1"
        )
    else:
        topology = topologies.get_topology_desc(TPUS[target], "tpu")
    return topology.devices[0]


def judge(executable: Any, target: str, facts: dict[str, Any]) -> tuple[list[str], str]:
    """Returns a program's faults, and a description of it."""
    text, memory = executable.hlo_modules()[0].to_string(), executable.get_compiled_memory_stats()
    work = hlo.whole_array_work(text, facts["capacity"] // 2, facts["large"])
    may_stage = target in TPUS and facts["capacity"] < NEVER_ON_CHIP
    faults = [item for item in work if not (may_stage and item.startswith(hlo.STAGING))]
    held = memory.argument_size_in_bytes
    notes = [f"{held / 2**20:,.0f} MiB"] + ["staged on chip"] * (work != faults)
    if memory.output_size_in_bytes - memory.alias_size_in_bytes > held / 8 + 2**20:
        faults.append("variables are not updated in place")
    if facts["frame_bytes"]:
        excess = held / (facts["capacity"] * facts["frame_bytes"]) - 1
        notes.append(f"{excess:.1%} above the images' bytes")
        faults += ["too much padding"] * (excess > MAX_PADDING)
    if target == "h100" and facts["most_launches"]:
        launches, waits = hlo.launches(text)
        notes.append(f"{launches} launches, {waits} waits")
        faults += [f"over {facts['most_launches']} launches"] * (launches > facts["most_launches"])
        faults += ["it waits for the host"] * (waits > 0)
    return faults, ", ".join(notes)


def main(folder: pathlib.Path, targets: list[str], spread: bool) -> int:
    index = json.loads((folder / "programs.json").read_text())
    devices = {target: describe(target) for target in targets}

    def check(target: str, name: str) -> bool:
        executable = backend.build(
            devices[target], (folder / f"{name}.mlir").read_text(), load=False
        )
        (folder / f"{name}.{target}.hlo").write_text(executable.hlo_modules()[0].to_string())
        faults, description = judge(executable, target, index[name])
        passed = bool(faults) == index[name]["must_fail"]
        verdict = "; ".join(faults) or "in place"
        print(
            f"{'ok' if passed else 'FAIL':4} {target:4} {name:28} {verdict} ({description})",
            flush=True,
        )
        return passed

    jobs = zip(itertools.cycle(targets), index) if spread else itertools.product(targets, index)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as threads:
        results = list(threads.map(lambda job: check(*job), jobs))
    if "h100" in devices:
        launches, waits = hlo.launches(peers.compile_flashbax_cycle(devices["h100"], 2**20, 256))
        print(f"     h100 flashbax's cycle, in its GPU mode: {launches} launches, {waits} waits")
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    return int(not all(results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("targets", nargs="+", choices=[*TPUS, "h100"])
    parser.add_argument("--spread", action="store_true", help="give each program one target only")
    sys.exit(main(**vars(parser.parse_args())))
