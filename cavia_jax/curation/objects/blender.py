"""Finds and starts Blender, and sends requests to the script that runs inside it."""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cavia_jax.cameras import Cameras, pinhole
from cavia_jax.curation.objects import inside_blender
from cavia_jax.curation.objects.gltf import Animation, Gltf
from cavia_jax.errors import CaviaError

INSTALL_HINT = (
    "Install it from blender.org, with `apt install blender python3-numpy` or with "
    "`pip install bpy`, or name it with --blender."
)
MACOS_PATH = "/Applications/Blender.app/Contents/MacOS/Blender"


def find_blender(program_name: str | None = None, engine: str = "cycles") -> str:
    """Returns the path of Blender, or of a Python with `bpy`, after a test render with `engine`.

    `program_name` overrides the search.
    """
    if program_name:
        program = shutil.which(os.path.expanduser(program_name))
    else:
        bpy_python = sys.executable if importlib.util.find_spec("bpy") else None
        program = shutil.which("blender") or shutil.which(MACOS_PATH) or bpy_python
    if not program:
        message = f"{program_name} is not a program." if program_name else "This needs Blender."
        raise CaviaError(message, hint=INSTALL_HINT)
    try:
        with open_blender(program, engine) as blender:
            blender.send_request("load", file=None)
            blender.render_frame(Cameras([np.eye(4)], pinhole(1, 1)), 0, (4, 4), 1)
            return os.path.abspath(program)
    except CaviaError as error:
        hint = INSTALL_HINT if engine == "cycles" else "EEVEE needs OpenGL: try --engine cycles."
        raise CaviaError(f"{program} does not work. {error}", hint=hint) from error


@dataclass(frozen=True)
class Blender:
    """A running Blender process, which exchanges files through `temporary_directory`."""

    process: "subprocess.Popen[str]"
    temporary_directory: Path

    def load(self, asset: Gltf, animation: Animation | None) -> None:
        """Replaces the scene with `asset`, keeping only `animation`."""
        asset.write(self.temporary_directory / "asset.glb", animation)
        try:
            self.send_request("load", file=str(self.temporary_directory / "asset.glb"))
        except CaviaError as error:
            if "draco" not in str(error).lower():
                raise
            raise CaviaError(
                f"{asset.file.name} is compressed with Draco, which this Blender cannot read.",
                hint="Name one from blender.org with --blender.",
            ) from error

    def normalize_asset(self, center: np.ndarray, radius: float) -> None:
        """Transforms the asset so that the sphere of `center` and `radius` is the unit sphere."""
        self.send_request("normalize_asset", center=center.tolist(), radius=radius)

    def read_mesh(self, time: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns vertices [N, 3] and triangles' vertex indices [T, 3] at `time` seconds."""
        file = self.temporary_directory / "mesh.npz"
        self.send_request("export_mesh", time=time, file=str(file))
        with np.load(file) as mesh:
            return mesh["vertices"], mesh["triangles"]

    def render_frame(
        self, camera: Cameras, time: float, size: tuple[int, int], samples: int
    ) -> Image.Image:
        """Returns an RGBA image of `size` (H, W) at `time` seconds, with `samples` per pixel."""
        pose = camera.camera_to_world[0].tolist()
        focal = camera.intrinsics[0, 0, 0]
        file = str(self.temporary_directory / "frame.png")
        self.send_request(
            "render_frame", time=time, pose=pose, focal=focal, size=size, samples=samples, file=file
        )
        with Image.open(file) as image:
            return image.copy()

    def send_request(self, action: str, **arguments: Any) -> Any:
        """Calls the `BlenderScene` method `action` with `arguments`, and returns its value.

        Raises CaviaError if the method fails or Blender exits.
        """
        assert self.process.stdin
        assert self.process.stdout
        with contextlib.suppress(BrokenPipeError):  # its last output then explains the exit
            print(json.dumps({"action": action, **arguments}), file=self.process.stdin, flush=True)
        last_line = "nothing"
        for line in self.process.stdout:
            if line.startswith(inside_blender.RESPONSE_PREFIX):
                response = json.loads(line.removeprefix(inside_blender.RESPONSE_PREFIX))
                if "error" in response:  # an operator's message holds a whole traceback
                    lines = [text for text in response["error"].splitlines() if text.strip()]
                    cause = [text for text in lines if not text.startswith("Location:")][-1]
                    raise CaviaError(f"Blender: {cause.rstrip('.')}.")
                return response["value"]
            last_line = line.strip() or last_line
        raise CaviaError(
            f"Blender stopped with status {self.process.wait()}, and said: {last_line}."
        )


@contextlib.contextmanager
def open_blender(program: str, engine: str = "cycles", threads: int = 1) -> Iterator[Blender]:
    """Starts `program`, a Blender or a Python with `bpy`, and kills it when the block ends."""
    script = inside_blender.__file__
    if Path(program).name.startswith("python"):
        command = [program, "-I", script]
    else:
        command = [program, "--background", "--factory-startup", "-noaudio", "--python", script]
    # A distribution's Blender takes the first Python on PATH for its own, even a virtual one.
    path = os.pathsep.join([os.path.dirname(program), os.environ.get("PATH", "")])
    with tempfile.TemporaryDirectory() as temporary_directory:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PATH": path, "TMPDIR": temporary_directory},
            encoding="utf-8",
            errors="replace",
        )
        try:
            blender = Blender(process, Path(temporary_directory))
            blender.send_request("start", engine=engine, threads=threads)
            yield blender
        finally:
            process.kill()
            process.communicate()
