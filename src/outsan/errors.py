"""The exceptions and the warning."""


class OutsanError(Exception):
    """Base class of every error that outsan raises."""


class OutsanTypeError(OutsanError, TypeError):
    """An argument has the wrong type."""


class OutsanValueError(OutsanError, ValueError):
    """An argument has the right type and a wrong value."""


class UnsupportedValueError(OutsanTypeError):
    """A value cannot be converted to a tensor."""


class UnsupportedCacheError(UnsupportedValueError):
    """A cache cannot be converted or rebuilt faithfully."""


class StructureMismatchError(OutsanValueError):
    """Two batches, or two ranks, hold values that cannot be joined."""


class SpillError(OutsanError, OSError):
    """Predictions cannot be written to the spill folder."""


class FolderError(OutsanError, OSError):
    """A folder of predictions cannot be written or read."""


class MissingExampleError(OutsanError, LookupError):
    """A folder of predictions does not hold every example that is needed."""


class OutsanIndexError(OutsanError, IndexError):
    """A position is out of range."""


class OutsanKeyError(OutsanError, KeyError):
    """No example has a value of some name."""

    __str__ = Exception.__str__


class OutsanWarning(UserWarning):
    """A result differs from what the caller may expect: a value was dropped, or rows are repeated."""
