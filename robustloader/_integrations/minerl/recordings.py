"""A folder of trajectories as a map-style dataset. minerl loads each one, and this module adds the checks it lacks."""

from __future__ import annotations

import errno
import importlib
import json
import os
import re
from typing import Any, Callable

from .arrays import Layout, count_steps, read_headers
from .printed_errors import capture_errors

FILES = ("recording.mp4", "rendered.npz", "metadata.json")


class Recordings:
    """Keyed by folder name. It holds the pipeline's class, since a pipeline can't be pickled."""

    def __init__(self, pipeline: Any, root: str) -> None:
        self._pipeline = pipeline
        self.root = root
        self.layout: Layout | None = None
        self.frame_shape: tuple[int, ...] | None = None

    def objection(self, name: str) -> str | None:
        """Why minerl would refuse a trajectory's name, or None.

        minerl searches the whole path for the version, so it takes "conv1_" for version 1.
        """
        if self._pipeline._is_blacklisted(name):
            return "minerl's blacklist names this trajectory as corrupt"
        version = importlib.import_module("minerl.data.version")
        prefix = re.match(r"v(\d+)_", os.path.basename(name))
        if prefix is None or int(prefix[1]) not in getattr(version, "ALLOWED_VERSIONS", [version.DATA_VERSION]):
            try:
                version.assert_prefix(os.path.join(self.root, name))
            except Exception:
                return (
                    f"the folder's name lacks a version prefix that this minerl accepts, such as {version.FILE_PREFIX}"
                )
        return None

    def __getitem__(self, name: str) -> Any:
        folder = os.path.normpath(os.path.join(self.root, name))
        video, arrays, metadata = paths = [os.path.join(folder, file) for file in FILES]
        for path in paths:
            if os.stat(path).st_size == 0:
                raise OSError(errno.ENODATA, "The file is empty", path)
        if (objection := self.objection(name)) is not None:
            raise ValueError(objection)
        steps = count_steps(_read_arrays(arrays), self.layout)
        claimed = _claimed_frames(metadata)
        try:
            with capture_errors() as printed:
                _check_alignment(video, claimed, steps)
                trajectory, read_it_all = self._load(folder)
                if trajectory is None or not read_it_all:
                    _check_alignment(video, claimed, steps, trust_header=False)
        except ValueError as error:
            if printed.decoder_errors:
                error.args = (f"{error} (the decoder says: {printed.decoder_errors[0]})",)
            raise
        if printed.decoder_errors:
            raise ValueError(f"recording.mp4 is corrupt (the decoder says: {printed.decoder_errors[0]})")
        if trajectory is None:
            raise printed.error or ValueError("minerl returned None for this trajectory, and gave no cause")
        self._check_frames(trajectory[0]["pov"], steps)
        return list(trajectory)

    def _load(self, folder: str) -> tuple[Any, bool]:
        """The trajectory, and whether minerl read exactly to the end of the video. minerl hides a failed last read."""
        owner = next(kind for kind in self._pipeline.__mro__ if "read_frame" in vars(kind))
        original, read_frame = vars(owner)["read_frame"], owner.read_frame
        last: list[Any] = []

        def watched(video: Any) -> Any:
            result = read_frame(video)
            last[:] = video, result[0]
            return result

        owner.read_frame = staticmethod(watched)
        try:
            trajectory = self._pipeline._load_data_pyfunc(folder, -1, None)
            return trajectory, bool(last) and last[1] and not last[0].grab()
        finally:
            owner.read_frame = original
            if last:
                # A traceback keeps the video open, and its decoder threads would print errors into a later load.
                last[0].release()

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


def _check_alignment(path: str, claimed: int, steps: int, trust_header: bool = True) -> None:
    """minerl aligns frames from the claimed end of the video, so a wrong frame count shifts every frame."""
    cv2 = importlib.import_module("cv2")
    video = cv2.VideoCapture(path)
    try:
        if not video.isOpened():
            raise ValueError("recording.mp4 is truncated or corrupt, and can't be opened")
        frames = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
        if frames != claimed or not trust_header:  # the header's count can be an estimate
            frames = sum(1 for _ in iter(video.grab, False))
    finally:
        video.release()
    if frames != claimed:
        raise ValueError(
            f"recording.mp4 has {frames} frames and metadata.json claims {claimed} (true_video_frame_count), "
            "so the frames would be out of step with the actions"
        )
    if frames <= steps:
        raise ValueError(f"recording.mp4 is too short: it has {frames} frames, and {steps} steps need {steps + 1}")


class Listing:
    """Lists the trajectories in minerl's order, along with the damaged ones that minerl skips or fails on."""

    def __init__(self, root: str, objection: Callable[[str], object], shuffle: Callable[[Any], None]) -> None:
        """`objection` says why minerl wouldn't list a trajectory. Names are relative to `root`."""
        self._root = root
        self._objection = objection
        self._shuffle = shuffle
        self.unlisted: list[str] = []
        self.listed = self._walk(root)
        shuffle(self.listed)

    @property
    def names(self) -> list[str]:
        """All names. Those that minerl wouldn't list come last, so that they don't change the order of the rest."""
        return [*self.listed, *self.unlisted]

    def _walk(self, folder: str) -> list[str]:
        """minerl shuffles once in each folder, and then once more."""
        name = os.path.relpath(folder, self._root)
        try:
            entries = os.listdir(folder)
        except OSError:
            if folder == self._root:
                raise
            self.unlisted.append(name)
            return []
        suffixes = {os.path.splitext(entry)[1] for entry in entries}
        found = []
        if suffixes >= {".mp4", ".npz"} and self._objection(name) is None:
            found.append(name)
        elif folder != self._root and (set(entries) & set(FILES) or _is_empty_trajectory(name, entries)):
            self.unlisted.append(name)
        for entry in entries:
            if os.path.isdir(path := os.path.join(folder, entry)):
                found += self._walk(path)
        self._shuffle(found)
        return found


def _is_empty_trajectory(name: str, entries: list[str]) -> bool:
    """Whether this is an empty folder that is named like a trajectory."""
    version, underscore, _ = os.path.basename(name).partition("_")
    return not entries and bool(underscore) and version[:1] == "v" and version[1:].isdecimal()
