"""Compiles a config's real train step on one accelerator, and compares its memory with the plan's.

It needs no weights and no data, and allocates no state.

python benchmarks/memory.py static one_gpu
python benchmarks/memory.py static --accumulation 2
"""

import argparse

import jax

from cavia_jax import runtime, sharding
from cavia_jax.training import plan
from cavia_jax.training.config import read_config
from cavia_jax.training.hardware import GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", help="files or names")
    parser.add_argument("--accumulation", type=int, default=1, help="passes of one sample each")
    args = parser.parse_args()
    runtime.enable_compilation_cache()
    device = jax.devices()[0]
    mesh = sharding.make_mesh(sharding.MeshConfig(), [device])
    for name in args.configs:
        config = read_config(name, dict.fromkeys(("batch_size", "accumulation"), args.accumulation))
        experiment = plan.open_experiment_for_planning(config)
        print(f"{name} on {device.device_kind}, {experiment.dtype}, {args.accumulation} × 1 sample")
        with jax.set_mesh(mesh):
            compiled = plan.trace_step(experiment, mesh).lower().compile()
        compiled_bytes = plan.get_compiled_memory(compiled)
        for part, size in compiled_bytes.items():
            print(f"  compiled, {part:27}{size / GIB:8.3f} GiB", flush=True)
        planned_bytes = plan.estimate_memory(experiment, mesh)
        for part, size in planned_bytes.items():
            print(f"  planned, {part:28}{size / GIB:8.3f} GiB")
        compiled_total = sum(compiled_bytes.values())
        planned_total = sum(planned_bytes.values())
        print(
            f"  compiled {compiled_total / GIB:.2f} GiB, planned {planned_total / GIB:.2f} GiB",
            end="",
        )
        print(f" ({planned_total / compiled_total - 1:+.1%})", flush=True)


if __name__ == "__main__":
    main()
