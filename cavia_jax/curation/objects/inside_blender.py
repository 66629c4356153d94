"""The script that runs inside Blender 3.4 or later. It cannot import this package.

It reads one JSON request per line, and answers each with a line that starts with `RESPONSE_PREFIX`.
Its world has glTF's axes: y is up, and an asset faces +z.
"""

import json
import sys
from typing import Any

RESPONSE_PREFIX = "@cavia "
FRAME_RATE = 24


class BlenderScene:
    """Loads, measures and renders an asset. Each public method is a request's "action"."""

    def __init__(self) -> None:
        import bpy
        import numpy as np

        if "bool" not in vars(np):  # Blender 3's importer is older than Debian's NumPy
            vars(np)["bool"] = bool
        self.bpy, self.np = bpy, np

    def start(self, engine: str, threads: int) -> str:
        """Stores the render `engine` and the number of `threads`, and returns Blender's version."""
        self.engine, self.threads = engine, threads
        return self.bpy.app.version_string

    def load(self, file: str | None) -> None:
        """Resets the scene, and imports the glTF `file` unless it is None."""
        bpy = self.bpy
        bpy.ops.wm.read_factory_settings(use_empty=True)
        self.scene = scene = bpy.context.scene
        scene.render.fps = FRAME_RATE
        if file:
            bpy.ops.import_scene.gltf(filepath=file)
        for image in bpy.data.images:
            if not image.size[0]:  # it would be drawn in magenta
                raise ValueError(f"the texture {image.name} cannot be decoded")

        # The importer adds a mesh that represents bones in the editor.
        rigs = [scene_object for scene_object in scene.objects if scene_object.type == "ARMATURE"]
        for shape in {bone.custom_shape for rig in rigs for bone in rig.pose.bones} - {None}:
            bpy.data.objects.remove(shape)
        for scene_object in scene.objects:
            scene_object.hide_render |= scene_object.type == "LIGHT"
        roots = [scene_object for scene_object in scene.objects if scene_object.parent is None]
        self.root = self._add_object("root", None)
        for scene_object in roots:
            scene_object.parent = self.root
        self.normalize_asset([0, 0, 0], 1)
        self._add_lights()
        self._configure_rendering()

    def normalize_asset(self, center: list[float], radius: float) -> None:
        """Maps the sphere of `center` and `radius` around the asset to the unit sphere."""
        x, y, z = (-value / radius for value in center)
        scale = 1 / radius
        self._set_pose(
            self.root, [[scale, 0, 0, x], [0, 0, scale, y], [0, -scale, 0, z], [0, 0, 0, 1]]
        )

    def export_mesh(self, time: float, file: str) -> None:
        """Saves the world-space vertices and triangles at `time` seconds to the .npz `file`."""
        np = self.np
        self._set_time(time)
        vertices, triangles, vertex_count = [np.empty((0, 3))], [np.empty((0, 3), int)], 0
        for instance in self.bpy.context.evaluated_depsgraph_get().object_instances:
            scene_object = instance.object
            if scene_object.type != "MESH" or scene_object.hide_render:
                continue
            mesh = scene_object.to_mesh()
            mesh.calc_loop_triangles()
            points = np.empty(3 * len(mesh.vertices), np.float32)
            corners = np.empty(3 * len(mesh.loop_triangles), np.int32)
            mesh.vertices.foreach_get("co", points)
            mesh.loop_triangles.foreach_get("vertices", corners)
            matrix = np.array(instance.matrix_world)
            vertices.append(points.reshape(-1, 3) @ matrix[:3, :3].T + matrix[:3, 3])
            triangles.append(corners.reshape(-1, 3) + vertex_count)
            vertex_count += len(mesh.vertices)
            scene_object.to_mesh_clear()
        np.savez(file, vertices=np.concatenate(vertices), triangles=np.concatenate(triangles))

    def render_frame(
        self, time: float, pose: list, focal: float, size: list[int], samples: int, file: str
    ) -> None:
        """Renders the scene at `time` seconds to the PNG `file`, at `size` (height, width).

        `pose` is camera-to-world with OpenCV's axes, `focal` is in image widths, and `samples` is
        per pixel.
        """
        scene = self.scene
        self._set_time(time)
        self._set_pose(scene.camera, (self.np.array(pose) * [1, -1, -1, 1]).tolist())
        scene.camera.data.lens = focal * scene.camera.data.sensor_width
        scene.render.resolution_y, scene.render.resolution_x = size
        scene.cycles.samples = scene.eevee.taa_render_samples = samples
        self.bpy.ops.render.render()
        self.bpy.data.images["Render Result"].save_render(file)

    def _set_time(self, time: float) -> None:
        """Moves the animation to `time`, in seconds."""
        frame, fraction = divmod(round(time * FRAME_RATE, 4), 1)
        if abs(self.scene.frame_current_final - frame - fraction) > 1e-4:
            self.scene.frame_set(int(frame), subframe=fraction)

    def _add_object(self, name: str, data: Any) -> Any:
        scene_object = self.bpy.data.objects.new(name, data)
        self.scene.collection.objects.link(scene_object)
        return scene_object

    def _set_pose(self, scene_object: Any, matrix: list) -> None:
        """Gives `scene_object` the object-to-world `matrix` [4, 4]."""
        from mathutils import Matrix

        scene_object.matrix_world = Matrix(matrix)

    def _add_lights(self) -> None:
        """Adds a uniform sky, so that no side is dark, and a soft sun that shows the shape."""
        self.scene.world = world = self.bpy.data.worlds.new("sky")
        world.use_nodes = True
        sky = next(node for node in world.node_tree.nodes if node.type == "BACKGROUND")
        sky.inputs[0].default_value = (0.65, 0.65, 0.65, 1)
        sun = self._add_object("sun", self.bpy.data.lights.new("sun", "SUN"))
        sun.data.energy, sun.data.angle = 1.1, 0.5
        sun.rotation_euler = (-0.9, 0.5, 0)

    def _configure_rendering(self) -> None:
        """Adds the camera, and sets the options that every render shares."""
        scene, render = self.scene, self.scene.render
        scene.camera = self._add_object("camera", self.bpy.data.cameras.new("camera"))
        scene.camera.data.sensor_fit = "HORIZONTAL"
        scene.camera.data.clip_start = 0.01
        # Blender 4.2 to 4.5 have another name for EEVEE.
        renamed = (4, 2) <= self.bpy.app.version < (5, 0)
        eevee = "BLENDER_EEVEE_NEXT" if renamed else "BLENDER_EEVEE"
        render.engine = "CYCLES" if self.engine == "cycles" else eevee
        render.threads_mode, render.threads = "FIXED", self.threads
        render.film_transparent = render.use_persistent_data = True
        render.resolution_percentage, render.dither_intensity = 100, 0
        render.image_settings.file_format, render.image_settings.color_mode = "PNG", "RGBA"
        render.image_settings.compression = 0
        scene.view_settings.view_transform = "Standard"
        # A denoiser invents other detail in each view, and Debian's build has none.
        scene.cycles.use_denoising = False
        scene.cycles.max_bounces = 4


def serve_requests() -> None:
    """Answers each JSON request on stdin with a "value" or an "error" on stdout."""
    blender_scene = None
    for line in sys.stdin:
        request = json.loads(line)
        try:
            blender_scene = blender_scene or BlenderScene()
            response = {"value": getattr(blender_scene, request.pop("action"))(**request)}
        except Exception as error:
            response = {"error": f"{type(error).__name__}: {error}"}
        print(f"\n{RESPONSE_PREFIX}{json.dumps(response)}", flush=True)


if __name__ == "__main__":
    serve_requests()
