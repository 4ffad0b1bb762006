"""What became of a case."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """`passed` is None if it did not run.

    `message` says why it failed, why it is not supported, or that its op is decomposed.
    """

    backend: str
    subject: str
    params: str
    supported: bool = True
    passed: bool | None = None
    message: str = ""
    nmse: float | None = None
    limit: float | None = None
    crashed: bool = False  # it hung, or took its device or its process down
    tolerance: str = ""  # the backend's reason, if it passed only within a limit that it declares
    expected_failure: str = ""  # the backend's reason, if it declares this failure

    @property
    def name(self) -> str:
        return f"{self.subject}({self.params})"

    @property
    def failed(self) -> bool:
        """Whether it did not pass, and the backend had not said so."""
        return self.passed is False and not self.expected_failure


@dataclass(frozen=True)
class Speed(Result):
    """A timed case. `share` is that of the device's bandwidth or flops, whichever is nearer."""

    seconds: float = 0.0
    unfused_seconds: float | None = None
    nbytes: float = 0.0
    flops: float = 0.0
    share: float = 0.0
    runs: int = 0
