"""Every error that input can cause."""


class Error(Exception):
    """Bad input: the message names the op or file, what was expected and what came."""


class ShapeError(Error):
    """An op or a plan was given a shape or type that it cannot take."""


class BackendError(Error):
    """A backend is unknown, unusable here, out of memory, or cannot run an op."""


class DeviceLimitError(BackendError):
    """A call went past a limit of the device that only running it can reveal."""


class FileError(Error):
    """A file is missing, damaged, or of a kind that ggpy does not read."""
