"""Render 3D assets into training clips with Blender. Run it again to resume."""

import argparse

from cavia_jax.cli import _arguments, _building
from cavia_jax.cli._building import parse_count
from cavia_jax.curation import filters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "assets",
        nargs="+",
        type=_arguments.parse_local_path,
        metavar="ASSET",
        help="a .glb or .gltf, or a directory",
    )
    add("--out", required=True, metavar="DIR", help="a new directory, such as data/objaverse")
    add(
        "--kind",
        choices=("auto", "static", "dynamic"),
        default="auto",
        help="static: an orbit of every asset at rest; dynamic: views of the animated ones only; "
        "default: each as it comes",
    )
    add("--size", type=_arguments.parse_size, default="512", help="or HEIGHTxWIDTH; default: 512")
    add("--orbit-frames", type=parse_count, default=84, metavar="N", help="default: %(default)s")
    add("--views", type=parse_count, default=4, metavar="V", help="of an animation; default: 4")
    add("--frames", type=parse_count, default=14, metavar="F", help="in each view; default: 14")
    add(
        "--engine",
        choices=("cycles", "eevee"),
        default="cycles",
        help="cycles, the default, runs on the CPU; eevee, the paper's choice, is for a GPU",
    )
    add(
        "--samples",
        type=parse_count,
        default=16,
        metavar="N",
        help="per pixel; default: %(default)s",
    )
    add("--blender", metavar="PROGRAM", help="Blender, or a Python with bpy; default: from PATH")
    add(
        "--captions",
        type=_arguments.parse_local_path,
        metavar="FILE",
        help="Cap3D's table of uid and caption",
    )
    add(
        "--lpips",
        type=_arguments.parse_local_path,
        metavar="DIR",
        help="a directory with LPIPS's weights",
    )
    _building.add_filter_arguments(parser, filters.RENDER_FILTERS, timeout=3600)


def run_command(args: argparse.Namespace) -> None:
    from cavia_jax.curation.objects import gltf, lpips, metadata
    from cavia_jax.curation.objects.assets import Asset, AssetRecipe
    from cavia_jax.curation.objects.blender import find_blender
    from cavia_jax.curation.sources import find_sources
    from cavia_jax.data.builder import check_build_directory

    check_build_directory(args.out)
    files = find_sources(args.assets, gltf.SUFFIXES)
    recipe = AssetRecipe(
        blender=find_blender(args.blender, args.engine),
        kind=args.kind,
        size=args.size,
        orbit_frames=args.orbit_frames,
        views=args.views,
        frames=args.frames,
        engine=args.engine,
        samples=args.samples,
        lpips=args.lpips and args.lpips.absolute(),
        skip=tuple(sorted(set(args.skip))),
        seed=args.seed,
        threads=_building.get_threads_per_worker(args, len(files)),
    )
    if recipe.lpips:
        lpips.load_weights(recipe.lpips)
    uids = (
        metadata.find_captioned_uids(args.captions, [f.stem for f in files])
        if args.captions
        else None
    )
    assets = [
        Asset(str(file), file.absolute(), recipe, None if uids is None else file.stem in uids)
        for file in files
    ]
    _building.filter_and_build(args, assets, "render")
