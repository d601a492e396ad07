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
    """A stream that broke because its worker died, which a handler for either may catch."""


class RankFailed(LoaderError):
    """With `lockstep`, another rank's loader failed on this step."""

    __module__ = "robustloader"


class RemoteError(LoaderError):
    """Stands in for an error that can't be raised as itself, and holds its whole text."""

    __module__ = "robustloader"
