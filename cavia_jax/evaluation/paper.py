"""The protocols of the paper's tables 1-3, and the figures that it prints (arXiv 2410.10774)."""

from typing import Any, NamedTuple

REAL10K, GENERAL = "Real10K", "General"
# The paper does not say which of SuperGlue's two sets of weights it took. RealEstate10K is indoors.
SUPERGLUE = "magic-leap-community/superglue_indoor"


class PaperTable(NamedTuple):
    """The protocol and the published scores of one of the paper's tables."""

    options: dict[str, Any]  # of `cavia evaluate`
    rows: dict[tuple[str, str], str]  # by scenes and method: the cells, separated by spaces


_COMMON_OPTIONS = {"count": 1000, "frames": 14, "size": (256, 256), "steps": 25, "free_focal": True}
_TWO_VIEW_OPTIONS = _COMMON_OPTIONS | {"views": 2, "matcher": SUPERGLUE}

TABLES = {
    "table1": PaperTable(
        _COMMON_OPTIONS | {"views": 1},
        {
            (REAL10K, "SVD"): "16.89 139.64 30.3 14.4/22.8/35.3 0.2/1.0/3.2",
            (REAL10K, "MotionCtrl"): "21.09 119.06 55.0 8.6/13.9/22.2 0.6/2.1/5.7",
            (REAL10K, "CameraCtrl"): "14.69 105.41 19.3 21.4/32.9/48.4 0.3/1.3/4.4",
            (REAL10K, "Cavia"): "11.43 55.10 14.4 22.9/34.5/50.1 5.1/12.7/24.6",
        },
    ),
    "table2": PaperTable(
        _TWO_VIEW_OPTIONS,
        {
            (REAL10K, "SVD"): "37.99 296.95 7.9/13.5/28.2 0.2/0.7/2.4 6.49 4.17",
            (REAL10K, "MotionCtrl"): "29.23 277.05 8.1/16.5/29.4 1.5/5.3/16.1 11.45 5.90",
            (REAL10K, "CameraCtrl"): "12.57 131.32 22.4/38.5/56.2 0.6/2.5/8.2 19.49 11.25",
            (REAL10K, "Cavia"): "8.82 94.86 23.9/37.4/52.9 3.3/10.2/23.5 29.39 15.22",
            (GENERAL, "MotionCtrl"): "47.31 313.92 4.9/11.3/21.9 0.7/2.4/8.2 8.12 3.93",
            (GENERAL, "CameraCtrl"): "26.71 221.23 14.1/26.9/43.2 0.5/1.7/5.7 15.13 7.35",
            (GENERAL, "Cavia"): "26.12 173.70 19.7/32.7/48.4 0.8/2.8/8.7 33.10 19.96",
        },
    ),
    "table3": PaperTable(
        _TWO_VIEW_OPTIONS,
        {
            (REAL10K, "w/o Plücker"): "12.75 195.84 12.1/21.9/35.5 1.6/5.8/16.4 14.74 10.02",
            (REAL10K, "w/o cross-frame"): "17.04 154.54 21.4/34.8/50.1 3.8/11.1/24.2 25.67 12.70",
            (REAL10K, "w/o cross-view"): "9.45 106.82 22.8/36.7/52.4 2.7/8.7/22.1 27.57 14.65",
            (REAL10K, "Cavia"): "8.82 94.86 23.9/37.4/52.9 3.3/10.2/23.5 29.39 15.22",
            (GENERAL, "w/o cross-frame"): "71.39 249.02 9.8/19.1/32.7 0.5/1.9/6.6 13.20 8.97",
            (GENERAL, "w/o cross-view"): "30.89 246.68 14.9/27.4/42.9 1.2/4.3/12.2 17.58 9.59",
            (GENERAL, "static only"): "27.20 185.58 15.9/28.7/44.1 1.4/4.6/12.9 21.75 12.04",
            (GENERAL, "w/o monocular"): "35.79 243.05 15.0/27.1/42.6 0.3/1.3/4.2 18.55 10.78",
            (GENERAL, "Cavia"): "26.12 173.70 19.7/32.7/48.4 0.8/2.8/8.7 33.10 19.96",
        },
    ),
}
