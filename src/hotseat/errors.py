"""The exceptions that hotseat raises. Each message names the cause and the remedy."""


class Error(Exception):
    """The base class of every error that hotseat raises to its users."""


class UnknownModel(Error):
    """No model is registered under the requested name."""


class ModelTooLarge(Error):
    """The request would not fit even if every other model were evicted."""


class LoadFailed(Error):
    """The model could not be loaded or restored. The cause is chained."""


class Deadlock(Error):
    """The request can never be granted, because of the leases that its caller holds."""


class WorkerLost(Error):
    """The process that held the model crashed, was killed or timed out."""


class JobNotStarted(WorkerLost):
    """The worker was lost before the job's function started, so a retry is always safe."""


class Closed(Error):
    """The pool or gateway is shutting down."""


class Cancelled(BaseException):
    """Raised in a cancelled job by `give_way` and `progress`. Like `KeyboardInterrupt`, it is not an `Exception`."""


class OutOfMemory(Exception):
    """Raised by a backend's `load` or `restore`, so that the scheduler frees more capacity and retries.

    A `restore` that raises it must leave the replica wholly offloaded. Users see `LoadFailed` once no retry can help.
    """
