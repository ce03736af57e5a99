"""The errors that gensocket raises."""


class GensocketError(Exception):
    """Base of every gensocket error. Its message names the cause and the fix."""


class StreamNotFound(GensocketError):
    """No server answered under that name in time."""


class StreamEnded(GensocketError):
    """The stream was stopped, or has no pass left for this trainer."""


class ProducerError(GensocketError):
    """The source raised. The message carries the producer's traceback."""


class ProducerLost(GensocketError):
    """The server's process died."""


class ConsumerDropped(GensocketError):
    """The stream went on without this trainer: it stalled, or its job lost a rank."""


class UsageError(GensocketError, ValueError):
    """A bad option, file or batch. Commands print it without a traceback."""
