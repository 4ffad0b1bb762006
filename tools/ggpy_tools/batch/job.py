"""What a batch job is asked to do."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import ggpy as gg
from ggpy_tools import options

if TYPE_CHECKING:
    from ggpy import llm
    from ggpy.llm.sampling import Sampler

Result = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """All that decides a row's result, and so must be the same when a job goes on."""

    score: bool
    raw: bool
    system: str | None
    predict: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    tokenizer: str | None
    precision: options.Precision
    context: int

    def sampler(self, line: int) -> "Sampler":
        """Each row draws its own numbers, whichever worker takes it and whenever."""
        from ggpy.llm.sampling import Sampler

        seed = None if self.seed == -1 else self.seed << 64 | line
        return Sampler(self.temperature, self.top_k, self.top_p, self.min_p, seed)

    def flags(self) -> dict[str, Any]:
        names = {"system": "system-prompt", "predict": "n-predict", "temperature": "temp"}
        names["context"] = "ctx-size"
        values = asdict(self)
        del values["tokenizer"]  # it is known by its content, and may move
        return {f"--{names.get(x, x).replace('_', '-')}": v for x, v in values.items()}


@dataclass(frozen=True)
class Setup:
    """Where and how a replica runs, which may change between the runs of one job."""

    source: str
    backend: str | None
    no_fuse: bool
    threads: int | None
    parallel: int

    def load(self, job: Job) -> "llm.Model":
        model = options.load_model(
            self.source,
            self.backend,
            self.no_fuse,
            job.precision,
            self.threads,
            job.context,
            job.tokenizer,
            sequences=self.parallel,
        )
        if job.system is not None and (job.raw or model.tokenizer.chat_template is None):
            raise gg.Error("--system-prompt needs a chat template, and none is in use")
        return model
