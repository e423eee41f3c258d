"""What limpet raises. Tell errors apart by class: their words may change."""


class LimpetError(Exception):
    """Every error that limpet raises. Each is of a built-in class too, such as `ValueError`.

    Example:
        >>> try:
        ...     limpet.DiagonalFisher("exakt")
        ... except limpet.LimpetError as error:
        ...     print(isinstance(error, limpet.errors.ArgumentError))
        True
    """


class ArgumentError(LimpetError):
    """An argument, a batch or a setting is wrong, and the caller can correct it."""


class BadValueError(ArgumentError, ValueError):
    """An argument has the right type and a wrong value."""


class BadTypeError(ArgumentError, TypeError):
    """An argument has a wrong type."""


class DegenerateError(LimpetError, ValueError):
    """The arguments are sound but the result is of no use, as a zero momentum is."""


class NotFiniteError(DegenerateError):
    """Weights, outputs or curvature hold NaN or infinity, as after training has diverged."""


class NotConvergedError(DegenerateError):
    """An iterative solve did not reach its answer, as when the curvature is nearly singular."""


class OverLimitError(DegenerateError):
    """Moving the weights back cannot bring the drift within its limit."""


class MismatchError(LimpetError, ValueError):
    """The model does not fit what a penalty holds, or a saved state has other settings."""


class UnsupportedError(LimpetError, ValueError):
    """limpet cannot give the right answer for this model or trainer, and so gives none."""


class ExtensionError(LimpetError, ValueError):
    """An estimator or a term broke its contract, for example with negative curvature."""


class UnreadableError(LimpetError, ValueError):
    """A file or a state is damaged, or is not what it was passed as."""


class NewerFormatError(UnreadableError):
    """A file was written by a later version of limpet."""


class FileError(LimpetError, OSError):
    """A file could not be written or fetched."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or folder does not exist."""


class ClusterError(LimpetError, OSError):
    """A cluster's scheduler does not answer."""


class MissingPackageError(LimpetError, ModuleNotFoundError):
    """An optional package is not installed."""


class ProcessError(LimpetError, RuntimeError):
    """Another process of the group failed."""


class LimpetWarning(UserWarning):
    """A warning of a kind that can be filtered by its class."""


class StatisticsMovedWarning(LimpetWarning):
    """Batch norm's running statistics have moved since consolidation."""


class PulledBackWarning(LimpetWarning):
    """Training ended over the limit on drift, and the weights were moved back."""


class NotHeldWarning(LimpetWarning):
    """A weight that an old task depends on has begun to train, and the penalty does not hold it."""
