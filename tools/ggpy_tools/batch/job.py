"""The settings of a batch job: those that decide its results, and those that may change."""

from dataclasses import dataclass
from typing import Any

from ggpy_tools.settings import SAMPLING_FLAGS, CacheType, Precision

Result = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """All that decides a row's result, and so must be the same when a job resumes."""

    score: bool
    raw: bool
    system: str | None
    predict: int
    sampling: dict[str, Any]  # the flags that were given, and the model's defaults for the rest
    seed: int
    variables: dict[str, Any]  # the chat template's
    tokenizer: str | None
    precision: Precision
    context: int
    cache_type: CacheType | None = None

    def flags(self) -> dict[str, Any]:
        """Without the tokenizer, which is known by its content, and may move."""
        flags: dict[str, Any] = {
            "--score": self.score,
            "--raw": self.raw,
            "--system-prompt": self.system,
            "--chat-template-kwargs": self.variables,
            "--precision": self.precision,
            "--cache-type-k": self.cache_type,
            "--ctx-size": self.context,
        }
        if self.score:
            return flags
        sampling = {"repetition_penalty": 1.0, "repeat_last_n": -1} | self.sampling
        flags |= {flag: sampling[name] for name, flag in SAMPLING_FLAGS.items()}
        return flags | {"--n-predict": self.predict, "--seed": self.seed}


@dataclass(frozen=True)
class Setup:
    """Where and how a replica runs, which may change between the runs of one job."""

    source: str
    backend: str | None
    no_fuse: bool
    threads: int | None
    parallel: int
