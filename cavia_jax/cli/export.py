"""Write a model for diffusers, or as a directory that is ready for the Hugging Face hub."""

import argparse

from cavia_jax.cli._arguments import MODEL_HELP, add_code_argument, parse_path
from cavia_jax.process import disable_accelerators


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    add_code_argument(parser)
    parser.add_argument(
        "--format", choices=["diffusers", "hub"], required=True, help="the layout to write"
    )
    parser.add_argument("--out", type=parse_path, required=True, help="a new or empty directory")


def run_command(args: argparse.Namespace) -> None:
    from cavia_jax.weights.converters import export

    disable_accelerators()
    write = export.export_to_diffusers if args.format == "diffusers" else export.export_to_hub
    write(args.model, args.out, progress=True, code=args.code)
    print(f"Wrote {args.out}. Its README.md says how to use it.")
    if args.format == "hub":
        print(f"Read that card and its licence, then upload: hf upload OWNER/NAME {args.out}")
