"""Targets that are out of reach on two cores, or are met only in some runs. docs/performance.md says what limits each.

Each has a guard in its place, a little worse than the worst figure that was measured, so that a real loss still fails.
"""

GUARDS = {
    # real
    **{f"{name}: robustloader over torch": 0.93 for name in ("crop v2", "resized", "video")},
    **{f"{name}: robustloader, short over torch, short": 0.87 for name in ("crop v2", "resized", "video", "audio")},
    **{f"{name}: filling over robustloader": 0.6 for name in ("crop v1", "crop v2", "resized", "audio")},
    "crop v1: warm over torch": 1.6,
    "resized: warm over MONAI": 1.1,
    "video: warm over MONAI": 0.3,
    "A hit above its copy, µs, with 1,000,000 entries": 35,
    "The same for robustloader, with its defaults, over torch's": 1.8,
    # speed
    "inline's speed over torch's": 0.78,
    "tiny over torch with no workers": 0.42,
    "images over the limit": 0.38,
    "replay over the limit": 0.48,
    "tiny's CPU time over the limit's": 6.2,
    "nested's CPU time over the limit's": 7.5,
    "jpeg beside the peers": 0.9,
    "padded beside the peers": 0.9,
    # training
    **{f"ready with the step {step}": 0.78 for step in ("model", "launches")},
    "stream with the step model": 0.88,
    "jpeg with the step launches": 0.9,
    # footprint
    "fields's memory over torch's": 1.65,
}
