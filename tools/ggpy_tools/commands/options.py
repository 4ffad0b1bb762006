"""The flags that the commands share, and their checks."""

import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Context, Option

from ggpy_tools.settings import SAMPLING_FLAGS, CacheType, Precision, backends

if TYPE_CHECKING:
    from ggpy import llm

ModelOption = Annotated[
    str, Option("-m", "--model", help="A GGUF or rwkv.cpp file, a folder, or a Hugging Face name.")
]
TokenizerOption = Annotated[
    str | None,
    Option(
        help="A tokenizer.json, World vocabulary or GGUF file, a folder or a Hugging Face name."
    ),
]
BackendOption = Annotated[
    str | None,
    Option(
        "-b",
        "--backend",
        help="One of `ggpy devices`, or several, as in cuda,cpu. By default, the best.",
    ),
]
NoFuseOption = Annotated[bool, Option("--no-fuse", help="Run each op as a span of its own.")]
PrecisionOption = Annotated[Precision, Option(help="exact rounds nothing below F32.")]
CacheTypeOption = Annotated[
    CacheType | None,
    Option("-ctk", "--cache-type-k", help="For keys and values. By default f16, or f32 if exact."),
]
ThreadsOption = Annotated[int | None, Option("-t", "--threads", min=1, help="CPU threads.")]
ContextOption = Annotated[
    int, Option("-c", "--ctx-size", min=0, help="The longest sequence; 0 is the model's own.")
]
RayOption = Annotated[
    str | None, Option("--ray", help="A Ray cluster's host:port, or 'local' to start one.")
]
JobsOption = Annotated[int, Option("-j", "--jobs", min=1, max=256, help="Processes that test.")]
ImportOption = Annotated[
    list[str] | None,
    Option("--import", help="A module or .py file with patterns, kernels or a backend of yours."),
]


@dataclass(frozen=True)
class ModelFlags:
    """Where and how a model runs."""

    backend: BackendOption = None
    no_fuse: NoFuseOption = False
    precision: PrecisionOption = Precision.FAST
    cache_type: CacheTypeOption = None
    threads: ThreadsOption = None
    budget: Annotated[
        list[str] | None, Option("--budget", help="The most to take of a backend, as in cuda=7.5G.")
    ] = None
    pin: Annotated[
        list[str] | None, Option("--pin", help="Tensors for a backend, as in '*_exps.*=cpu'.")
    ] = None
    stages: Annotated[int | None, Option(min=1, help="Split the model among Ray workers.")] = None
    address: RayOption = None

    def load(self, source: str, context: int, **more: Any) -> "llm.Model":
        from ggpy import llm

        if self.address is not None and self.stages is None:
            raise BadParameter("--ray needs --stages")
        more |= {"budgets": _budgets(self.budget), "pin": _pins(self.pin)}
        more |= {"stages": self.stages, "cluster": self.address, "threads": self.threads}
        more |= {"fuse": not self.no_fuse, "precision": self.precision.value}
        more |= {"kv_dtype": self.cache_type and self.cache_type.value}
        return llm.load(source, backends(self.backend), context=context or None, **more)


@dataclass(frozen=True)
class GenerationFlags:
    """How a prompt is read and a reply is sampled."""

    system: Annotated[str | None, Option("--system-prompt", help="A system message.")] = None
    template_flag: Annotated[
        str | None,
        Option("--chat-template-kwargs", help='As JSON, such as {"enable_thinking": false}.'),
    ] = None
    raw: Annotated[bool, Option("--raw", help="Skip the chat template.")] = False
    predict: Annotated[
        int, Option("-n", "--n-predict", min=-1, help="The most tokens to write; -1 is no limit.")
    ] = 512
    temperature: Annotated[
        float | None, Option("--temp", help="0 takes the likeliest token. By default, the model's.")
    ] = None
    top_k: Annotated[int | None, Option(help="Keep this many tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, Option(help="Keep this much probability.")] = None
    min_p: Annotated[float | None, Option(help="Drop tokens below this share of the best.")] = None
    repetition_penalty: Annotated[
        float | None, Option("--repeat-penalty", help="Make earlier tokens less likely; 1 is off.")
    ] = None
    repeat_last_n: Annotated[
        int | None, Option("--repeat-last-n", help="How many tokens the penalty covers; -1 is all.")
    ] = None
    seed: Annotated[int, Option("-s", "--seed", min=-1, help="-1 is a random seed.")] = -1
    tokenizer: TokenizerOption = None

    def sampling(self) -> dict[str, Any]:
        """The sampling flags that were given, checked, as options of `Sampler`."""
        from ggpy.llm.sampling.sampler import Sampler

        given = {x: getattr(self, x) for x in SAMPLING_FLAGS if getattr(self, x) is not None}
        Sampler(**given)
        return given

    def variables(self) -> dict[str, Any]:
        from ggpy.llm.tokenizer.chat.messages import check_variables

        flag = self.template_flag
        try:
            variables = json.loads("{}" if flag is None else flag)
        except (ValueError, RecursionError):
            variables = None
        if not isinstance(variables, dict):
            raise BadParameter(f"--chat-template-kwargs: expected a JSON object; got {flag!r}")
        return check_variables(variables)


def given_flags(command: Context) -> dict[str, str]:
    """The longest name of each flag on the command line, by its parameter."""
    sources = {x: command.get_parameter_source(x.name or "") for x in command.command.params}
    return {
        x.name or "": max(x.opts, key=len)
        for x, source in sources.items()
        if source and source.name == "COMMANDLINE"
    }


def refuse_flags(command: Context, mode: str, *unused: str) -> None:
    """Refuse these parameters' flags, which `mode` would otherwise ignore."""
    if flags := [flag for name, flag in given_flags(command).items() if name in unused]:
        raise BadParameter(f"{mode} has no use for {', '.join(flags)}")


def _budgets(flags: list[str] | None) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in flags or ():
        found = re.fullmatch(r"([^=]+)=(\d{1,15}(?:\.\d+)?)(?:([KMGT])(?:i?B)?)?", text, re.I)
        if not found:
            raise BadParameter(f"--budget: expected BACKEND=SIZE, as in cuda=7.5G; got {text!r}")
        sizes[found[1]] = int(float(found[2]) * 1024 ** " KMGT".index((found[3] or " ").upper()))
    return sizes


def _pins(flags: list[str] | None) -> dict[str, str]:
    pinned: dict[str, str] = {}
    for text in flags or ():
        glob, _, backend = text.rpartition("=")
        if not glob or not backend:
            raise BadParameter(f"--pin: expected GLOB=BACKEND, as in '*_exps.*=cpu'; got {text!r}")
        if pinned.setdefault(glob, backend) != backend:
            raise BadParameter(f"--pin: {glob!r} is given two backends")
    return pinned
