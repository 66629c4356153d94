"""Synthetic videos for tests, made without the package."""

from fractions import Fraction
from pathlib import Path

import av
import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.spatial.transform import Rotation

CAPTIONS = {"latin": "A walk in the park", "cyrillic": "Прогулка в парке", "arabic": "نزهة جميلة"}


def make_texture(seed=0, side=600):
    rng = np.random.default_rng(seed)
    coarse, fine = (rng.integers(128, size=(n, n, 3), dtype=np.uint8) for n in (9, side // 6))
    return sum(cv2.resize(x, (side, side), interpolation=cv2.INTER_CUBIC) for x in (coarse, fine))


def render_rotation(degrees=(12, 3, 0), frames=32, size=(120, 160), focal=0.9, seed=0):
    """Returns the frames and poses of a camera that pans, tilts and rolls by `degrees`."""
    (height, width), texture = size, make_texture(seed, 4 * max(size))
    intrinsics = np.array(
        [[focal * width, 0, width / 2], [0, focal * width, height / 2], [0, 0, 1]]
    )
    intrinsics[:2, 2] -= 0.5
    texture_intrinsics = intrinsics.copy()
    texture_intrinsics[:2, 2] = len(texture) / 2
    poses = np.tile(np.eye(4), (frames, 1, 1))
    angles = np.linspace(0, 1, frames)[:, None] * degrees
    poses[:, :3, :3] = Rotation.from_euler("yxz", angles, degrees=True).as_matrix()
    warps = intrinsics @ poses[:, :3, :3].swapaxes(1, 2) @ np.linalg.inv(texture_intrinsics)
    return [cv2.warpPerspective(texture, warp, (width, height)) for warp in warps], poses


def add_moving_ball(frames, radius=0.15):
    """Returns `frames` with a textured ball falling through them, and the ball's masks."""
    height, width, _ = frames[0].shape
    rows, columns = np.indices((height, width))
    ball_texture, drawn, masks = make_texture(9, 2 * max(height, width)), [], []
    for index, frame in enumerate(frames):
        y = round(height * (0.2 + 0.6 * index / len(frames)))
        masks.append(np.hypot(rows - y, columns - 0.4 * width) < radius * height)
        drawn.append(
            np.where(masks[-1][..., None], ball_texture[rows - y + height, columns], frame)
        )
    return drawn, np.array(masks)


def add_caption(frames, text):
    file = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    font = ImageFont.truetype(file, max(12, len(frames[0]) // 20))
    images = [Image.fromarray(frame) for frame in frames]
    for image in images:
        position = (image.width / 2, 0.9 * image.height)
        ImageDraw.Draw(image).text(
            position, text, "white", font, "mm", stroke_width=1, stroke_fill=0
        )
    return [np.asarray(image) for image in images]


def save_interlaced_video(file, fields, field_order="tff", codec="libx264"):
    """Weaves each pair of the progressive frames `fields`, and flags it with `field_order`."""
    first_row = ["tff", "bff"].index(field_order)
    height, width, _ = fields[0].shape
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add("buffer", f"video_size={width}x{height}:pix_fmt=rgb24:time_base=1/25"),
        graph.add("setfield", field_order),
        graph.add("scale", "interl=1"),
        graph.add("format", "yuv420p"),
        graph.add("buffersink"),
    ).configure()
    with av.open(str(file), "w") as container:
        options = {"flags": "+ildct+ilme", "qmax": "4", "g": "4"}
        stream = container.add_stream(codec, 25, options, width=width, height=height)
        for index in range(len(fields) // 2):
            woven = fields[2 * index + 1].copy()
            woven[first_row::2] = fields[2 * index][first_row::2]
            frame = av.VideoFrame.from_ndarray(woven, "rgb24")
            frame.pts = index
            graph.push(frame)
            container.mux(stream.encode(graph.pull()))
        container.mux(stream.encode())
    return file


def save_video(file, frames, times=None, codec="libx264", rotation=0, pixel_aspect=1, crf=12):
    """Encodes `frames` at `times` seconds. `rotation` is the anticlockwise display rotation."""
    times = np.arange(len(frames)) / 30 if times is None else times
    options = {"crf": str(crf), "preset": "ultrafast", "x265-params": "log-level=none"}
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(file), "w") as container:
        stream = container.add_stream(codec, round(1 / np.diff(times).min()), options)
        stream.codec_context.height, stream.codec_context.width, _ = frames[0].shape
        stream.codec_context.pix_fmt = "yuv420p10le" if codec == "libx265" else "yuv420p"
        stream.codec_context.time_base = Fraction(1, 6000)
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels, time in zip(frames, times, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = round(time * 6000), Fraction(1, 6000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file
