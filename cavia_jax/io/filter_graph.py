"""Builds FFmpeg filter graphs."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import av


def build_filter_graph(frame: "av.VideoFrame", **filters: str) -> Any:
    """Returns a graph that applies `filters`, name=options in order, to frames like `frame`."""
    import av.filter

    source_options = (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
        f":colorspace={frame.colorspace}:range={frame.color_range}"
    )
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add("buffer", source_options),
        *(graph.add(name, options) for name, options in filters.items()),
        graph.add("buffersink"),
    ).configure()
    return graph
