"""Targets that are out of reach on two cores. docs/performance.md says what limits each.

Each has a guard in its place, a little worse than the figure that is measured, so that a change for the worse fails.
"""

GUARDS = {
    # real
    **{f"{name}: robustloader over torch": 0.93 for name in ("resized", "video")},
    **{f"{name}: robustloader, short over torch, short": 0.9 for name in ("crop v2", "resized", "video", "audio")},
    **{f"{name}: filling over robustloader": 0.6 for name in ("crop v1", "crop v2", "resized", "audio")},
    "crop v1: warm over torch": 1.7,
    "resized: warm over MONAI": 1.1,
    "video: warm over MONAI": 0.4,
    "The same for robustloader, with its defaults, over torch's": 1.8,
    # speed
    "inline's speed over torch's": 0.78,
    "tiny over torch with no workers": 0.42,
    "images over the limit": 0.48,
    "replay over the limit": 0.48,
    "tiny's CPU time over the limit's": 4.4,
    "nested's CPU time over the limit's": 7.5,
    # footprint
    "fields's memory over torch's": 1.65,
}
