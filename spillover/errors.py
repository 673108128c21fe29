"""The errors that reach users. Each message names its cause and is shown without a traceback."""


class SpilloverError(Exception):
    """Something the user can act on."""


class ConfigError(SpilloverError, ValueError):
    """An option, a model or this machine rules out starting as asked."""


class RequestError(SpilloverError, ValueError):
    """One request is invalid. Nothing else is affected."""


class ContextLengthError(RequestError):
    """A prompt, with the output that it asks for, is longer than the model's context."""


class ReplicaError(SpilloverError, RuntimeError):
    """A replica has stopped, or could not do what it was asked."""


class NonFiniteError(ReplicaError):
    """The model computed NaN or infinity for one request. Nothing else is affected, and a retry would fail too."""
