"""A folder of trajectories as a map-style dataset: minerl loads each, between checks that it doesn't make."""

from __future__ import annotations

import errno
import importlib
import json
import os
from typing import Any

from .arrays import Layout, count_steps, read_headers
from .eavesdropping import eavesdrop

_FILES = ("recording.mp4", "rendered.npz", "metadata.json")


class Recordings:
    """Keyed by folder name. It holds the pipeline's class, since a pipeline can't be pickled."""

    def __init__(self, pipeline: Any, root: str) -> None:
        self._pipeline = pipeline
        self.root = root
        self.layout: Layout | None = None
        self.frame_shape: tuple[int, ...] | None = None

    def objection(self, folder: str) -> str | None:
        """Why minerl would refuse a folder for its name."""
        if self._pipeline._is_blacklisted(folder):
            return "minerl's blacklist names this trajectory as corrupt"
        try:
            importlib.import_module("minerl.data.version").assert_prefix(folder)
        except Exception:
            return "the folder's name lacks a version prefix that this minerl accepts, such as v4_"
        return None

    def __getitem__(self, name: str) -> Any:
        folder = os.path.normpath(os.path.join(self.root, name))
        video, arrays, metadata = paths = [os.path.join(folder, file) for file in _FILES]
        for path in paths:
            if os.stat(path).st_size == 0:
                raise OSError(errno.ENODATA, "The file is empty", path)
        if (objection := self.objection(folder)) is not None:
            raise ValueError(objection)
        steps = count_steps(_read_arrays(arrays), self.layout)
        claimed = _claimed_frames(metadata)
        with eavesdrop() as heard:
            problem = _misalignment(video, claimed, steps)
            trajectory = None if problem else self._pipeline._load_data_pyfunc(folder, -1, None)
            if trajectory is None and problem is None:
                problem = _misalignment(video, claimed, steps, trust_header=False)
        if problem or heard.decoder_errors:
            said = f" (the decoder says: {heard.decoder_errors[0]})" if heard.decoder_errors else ""
            raise ValueError((problem or "recording.mp4 is corrupt") + said)
        if trajectory is None:
            raise heard.error or ValueError("minerl returned None for this trajectory, and gave no cause")
        self._check_frames(trajectory[0]["pov"], steps)
        return list(trajectory)

    def _check_frames(self, frames: Any, steps: int) -> None:
        if len(frames) != steps or frames.dtype.kind == "O":
            raise ValueError(f"recording.mp4 ends early: minerl got {len(frames)} frames for {steps} steps")
        if self.frame_shape is not None and frames.shape[1:] != self.frame_shape:
            raise ValueError(
                f"recording.mp4 has frames of {frames.shape[1:]}; the environment's are {self.frame_shape}"
            )


def _read_arrays(path: str) -> Any:
    try:
        return read_headers(path)
    except OSError:
        raise
    except Exception as error:
        raise ValueError(f"rendered.npz is truncated or corrupt ({type(error).__name__}: {error})") from error


def _claimed_frames(path: str) -> int:
    with open(path) as file:
        try:
            facts = json.load(file)
        except ValueError as error:
            raise ValueError(f"metadata.json is not valid JSON ({error})") from error
    claimed = facts.get("true_video_frame_count") if isinstance(facts, dict) else None
    if not isinstance(claimed, int):
        raise ValueError("metadata.json lacks a whole number for true_video_frame_count")
    return claimed


def _misalignment(path: str, claimed: int, steps: int, trust_header: bool = True) -> str | None:
    """minerl lines the frames up from the claimed end of the video, so any error in that shifts them all."""
    cv2 = importlib.import_module("cv2")
    video = cv2.VideoCapture(path)
    try:
        if not video.isOpened():
            return "recording.mp4 is truncated or corrupt, and can't be opened"
        frames = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
        if frames != claimed or not trust_header:  # the header's count can be an estimate
            frames = sum(1 for _ in iter(video.grab, False))
    finally:
        video.release()
    if frames != claimed:
        return (
            f"recording.mp4 has {frames} frames and metadata.json claims {claimed} (true_video_frame_count), "
            "so the frames would be out of step with the actions"
        )
    if frames <= steps:
        return f"recording.mp4 is too short: it has {frames} frames, and {steps} steps need {steps + 1}"
    return None
