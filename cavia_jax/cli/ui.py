"""Serve a web page for generating videos, to this computer only."""

import argparse
import os
import signal
import tempfile
import threading
from pathlib import Path

from cavia_jax.cli import _arguments
from cavia_jax.errors import CaviaError, require_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _arguments.add_model_argument(parser)
    add("--port", type=int, help="default: the first free one from 7860")
    add(
        "--dtype",
        choices=["auto", "bfloat16", "float32"],
        default="auto",
        help="auto is bfloat16 on TPUs and on GPUs from Ampere on, and float32 elsewhere",
    )


def run_command(args: argparse.Namespace) -> None:
    require_extra("ui", "gradio")
    if args.port is not None and not 1 <= args.port <= 65535:
        raise CaviaError(f"--port must be from 1 to 65535, not {args.port}.")
    from cavia_jax.multiview.pipeline import Pipeline
    from cavia_jax.weights.finding import open_model

    if not open_model(args.model, code=args.code).config.switches.takes_cameras:
        raise CaviaError("This model has not learnt to follow cameras: use cavia generate.")
    print("Loading the model", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `kill` cleans up too
    with tempfile.TemporaryDirectory(
        prefix="cavia-ui-", ignore_cleanup_errors=True
    ) as temporary_directory:
        # Gradio would otherwise leave copies of uploads and results in a shared directory.
        os.environ.update(
            GRADIO_TEMP_DIR=f"{temporary_directory}/gradio", GRADIO_ANALYTICS_ENABLED="False"
        )
        from cavia_jax.web.page import build_page, serve_page

        pipeline = Pipeline.load(args.model, args.dtype, code=args.code)
        page = build_page(pipeline, Path(temporary_directory))
        print(f"Open {serve_page(page, args.port)} in a browser. Ctrl-C stops.", flush=True)
        threading.Event().wait()  # Gradio's own wait would go on to shut down under a run
