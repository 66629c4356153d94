"""Turn the weights of Stable Video Diffusion, CameraCtrl or MotionCtrl into a model directory."""

import argparse

from cavia_jax.errors import CaviaError, require_extra
from cavia_jax.process import disable_accelerators


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        help="SVD as a file, a diffusers directory or a hub name; a UNet; a LoRA; or a .ckpt file",
    )
    parser.add_argument(
        "--base",
        metavar="SVD",
        help="the rest, for CameraCtrl, a UNet or a LoRA: any source of SVD, or a converted one",
    )
    parser.add_argument(
        "--out",
        help="default: svd, cameractrl, motionctrl, unet or lora, under models/",
    )
    parser.add_argument(
        "--variant",
        choices=["svd", "xt"],
        help="whose sampling defaults to store; default: from the config or the file's name",
    )
    parser.add_argument(
        "--verify",
        action="store_true",
        help="compare the result with diffusers; if --out holds a model already, only that",
    )


def run_command(args: argparse.Namespace) -> None:
    from cavia_jax.io.outputs import check_output_directory, resolve_default_path, resolve_path
    from cavia_jax.weights.converters.conversion import CONVERTED, FROM_BASE
    from cavia_jax.weights.converters.svd_sources import VARIANT_NAMES, get_variant
    from cavia_jax.weights.folder import MANIFEST_FILENAME
    from cavia_jax.weights.importing import plan_conversion

    disable_accelerators()
    if args.verify:
        require_extra("parity", "torch", "diffusers", "transformers")
    elif args.out:
        check_output_directory(args.out)  # before any download
    conversion = plan_conversion(args.source, args.base, args.variant)
    output_directory = args.out or resolve_default_path(f"models/{conversion.name}")
    if args.verify and conversion.name != "svd":
        raise CaviaError("--verify compares the whole of SVD with diffusers: use it on the base.")
    is_verify_only = args.verify and (resolve_path(output_directory) / MANIFEST_FILENAME).exists()
    if not is_verify_only:
        check_output_directory(output_directory)
    status_labels = {CONVERTED: "to convert", FROM_BASE: FROM_BASE}
    for status, count in conversion.tensor_status_counts.most_common():
        print(f"{count:5} tensors {status_labels.get(status, f'left out: {status}')}")
    if not is_verify_only:
        frame_count = conversion.config.settings.frames
        print(f"Variant: {VARIANT_NAMES[get_variant(frame_count)]}, {frame_count} frames")
        conversion.write(output_directory, progress=True)
        print(f"Wrote {output_directory}")
    if conversion.config.switches.takes_cameras:
        print("It samples its views independently, unless `cavia generate` gets --cross-view.")
    if args.verify:
        _verify_conversion(args.source, args.variant, output_directory)


def _verify_conversion(source: str, variant: str | None, output_directory: str) -> None:
    """Compares each network in `output_directory` with diffusers' on the weights of `source`."""
    from cavia_jax.weights.converters.svd_sources import open_svd
    from cavia_jax.weights.converters.verify import TOLERANCE, compare_with_diffusers
    from cavia_jax.weights.folder import ModelFolder

    for network, error in compare_with_diffusers(
        open_svd(source, variant), ModelFolder.open(output_directory)
    ):
        print(f"{network:8} differs from diffusers by {error:.1e} (relative)", flush=True)
        if not error <= TOLERANCE:
            raise CaviaError(f"Verification failed: {network} is off by more than {TOLERANCE}.")
    print("Verified.")
