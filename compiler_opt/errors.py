"""Errors that a user can act on. Commands print them without a traceback."""


class Error(Exception):
    """Says what happened, where, and what to do."""


class ToolchainError(Error):
    """A compiler or tool is missing, or cannot do what was asked."""


class CorpusError(Error):
    """A corpus, or the build it should come from, cannot be read."""


class SnapshotError(Error):
    """A snapshot is missing, damaged or of the wrong kind."""


class NewerSnapshotError(SnapshotError):
    """A snapshot was written by a later release, so it is neither read nor replaced."""


class PolicyError(Error):
    """A policy is missing, damaged or does not fit the compiler."""


class PlanError(Error):
    """A plan is damaged or does not fit the code being compiled."""


class ProtocolError(Error):
    """The compiler sent something that is not LLVM's interactive protocol."""


class ObjectError(Error):
    """An object file or a binary cannot be read."""


class TrainingError(Error):
    """Training cannot start or go on."""
