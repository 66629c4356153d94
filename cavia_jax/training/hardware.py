"""Accelerators by their vendors' names, with the published memory and dense peak FLOP/s."""

import re
from dataclasses import dataclass

from cavia_jax.errors import CaviaError

GIB = 2**30
USABLE_MEMORY_FRACTION = 0.92  # of a chip's memory; the rest is for the runtime


@dataclass(frozen=True)
class Chip:
    """One accelerator, as JAX sees it."""

    kind: str  # JAX's `device_kind` or, for a GPU, a part of it
    memory: float  # bytes
    flops: float  # per second, in `dtype`
    cores: int = 1  # Google names v4 and v5p slices by their cores, and a chip has two
    dtype: str = "bfloat16"


CHIPS = {
    "v4": Chip("TPU v4", 32 * GIB, 275e12, cores=2),
    "v5p": Chip("TPU v5p", 95 * GIB, 459e12, cores=2),
    "v5e": Chip("TPU v5 lite", 16 * GIB, 197e12),
    "v6e": Chip("TPU v6 lite", 32 * GIB, 918e12),
    "tpu7x": Chip("TPU7x", 96 * GIB, 2307e12 / 2),  # half a chip: JAX's device, and Google's count
    "h200": Chip("H200", 140 * GIB, 989e12),
    "h100": Chip("H100", 80 * GIB, 989e12),
    "a100-80gb": Chip("A100", 80 * GIB, 312e12),
    "a100-40gb": Chip("A100", 40 * GIB, 312e12),
    "l4": Chip("L4", 22.5 * GIB, 121e12),
    "a4000": Chip("A4000", 16 * GIB, 77e12),
    "t4": Chip("T4", 15 * GIB, 8.1e12, dtype="float32"),
}
_KIND_ALIASES = {"TPU v5": "TPU v5p", "TPU v5e": "TPU v5 lite", "TPU v6e": "TPU v6 lite"}


def parse_hardware_name(name: str) -> tuple[Chip, int]:
    """Returns the chip and chip count of `name`: v5p-128 is 64 chips, h100-8 is 8, and t4 is 1."""
    pattern = rf"({'|'.join(CHIPS)})(?:-([1-9]\d{{0,5}}))?"
    if match := re.fullmatch(pattern, name.lower().replace("v5litepod", "v5e")):
        chip = CHIPS[match[1]]
        chip_count, remainder = divmod(int(match[2] or chip.cores), chip.cores)
        if not remainder:
            return chip, chip_count
    raise CaviaError(f"Hardware is named like v5p-128 or h100-8, from: {', '.join(CHIPS)}.")


def identify_chip(device_kind: str) -> Chip | None:
    """Returns the chip with JAX's `device_kind`, or None if it is not in `CHIPS`."""
    kind = _KIND_ALIASES.get(device_kind, device_kind)
    return next((chip for chip in CHIPS.values() if re.search(rf"\b{chip.kind}\b", kind)), None)
