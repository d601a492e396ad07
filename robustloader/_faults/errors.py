"""The errors that the loader raises on its own account."""


class LoaderError(RuntimeError):
    """The base of robustloader's own errors."""

    __module__ = "robustloader"


class WorkerDied(LoaderError):
    """A worker or the supervisor died, and starting another would not help."""

    __module__ = "robustloader"


class TooManyBadSamples(LoaderError):
    """An epoch met more bad samples than `max_bad` allows."""

    __module__ = "robustloader"


class StreamBroken(LoaderError):
    """An `IterableDataset` can't go on without losing or repeating more than is allowed."""

    __module__ = "robustloader"


class StreamDied(StreamBroken, WorkerDied):
    """A stream broke because its worker died. A handler for either base class catches it."""


class CheckFailed(LoaderError):
    """With `checks="raise"`, the pipeline was seen to give wrong data."""

    __module__ = "robustloader"


class RankFailed(LoaderError):
    """With `lockstep`, another rank's loader failed on this step."""

    __module__ = "robustloader"


class RemoteError(LoaderError):
    """Replaces an error that can't be raised as its own class, and holds that error's full text."""

    __module__ = "robustloader"
