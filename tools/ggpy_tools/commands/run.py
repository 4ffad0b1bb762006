"""`ggpy run`: stream a model's text."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

import ggpy as gg
from ggpy.runtime import discovery
from ggpy.wording import counted
from ggpy_tools.commands import options
from ggpy_tools.console import collector, inputs
from ggpy_tools.console.progress import Progress
from ggpy_tools.settings import backends


def run(
    source: options.ModelOption,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="The prompt.")] = None,
    file: Annotated[
        Path | None, Option("-f", "--file", help="A file with the prompt; - is stdin.")
    ] = None,
    *,
    generation: options.GenerationFlags,
    flags: options.ModelFlags,
    drafts: options.DraftFlags,
    context: options.ContextOption = 0,
) -> None:
    """Stream text, through the model's chat template if it has one."""
    from ggpy.llm.tokenizer.chat.process import worker

    if not generation.raw:
        worker.start()  # on another core, while the model loads
    sampling, variables = generation.sampling(), generation.variables()
    sampling |= {"seed": generation.seed, "stop": generation.stop_texts()}
    loading = {"tokenizer": generation.tokenizer, "draft": drafts.draft(), "prefix_cache": False}
    text, system = _read_prompt(prompt, file), generation.system
    with Progress() as progress:
        with progress.doing(f"loading {source}"):
            model = flags.load(source, context, **loading)
            for backend in discovery.listed(backends(flags.backend)) if not flags.stages else ():
                backend.favours_start = True
            if model.tokenizer.chat_template is not None and not generation.raw:
                messages = [] if system is None else [{"role": "system", "content": system}]
                messages.append({"role": "user", "content": text})
                sampling["chat_template_kwargs"] = variables
                request = model.request(messages, generation.predict, **sampling)
            elif system is None and not variables:
                request = model.request(text, generation.predict, **sampling)
            else:
                flag = "--chat-template-kwargs" if variables else "--system-prompt"
                raise gg.Error(f"{flag} needs a chat template, and none is in use")
        with progress.doing("preparing the model"):  # now, to keep it out of the speeds
            model.prepare(request)

        times = [time.perf_counter()]
        for piece in request.reply.texts(_timed(model.stream(request), times)):
            print(piece, end="", flush=True)
        print(flush=True)
    closing = _speeds(len(request.prompt), times)
    if loading["draft"]:
        closing += f" | drafts: {request.accepted_tokens} of {request.drafted_tokens} accepted"
    print(closing, file=sys.stderr)


def _read_prompt(prompt: str | None, file: Path | None) -> str:
    if prompt is not None and file is None:
        return prompt
    if prompt is None and file is not None:
        return inputs.read_prompt(file)
    problem = "give a prompt with either -p TEXT or -f FILE, or pipe it in"
    if prompt is None and inputs.is_piped():
        try:
            return inputs.read_prompt(inputs.STDIN)
        except gg.FileError as error:
            problem += f" ({error})"
    raise gg.Error(problem)


def _timed(tokens: Iterator[int], times: list[float]) -> Iterator[int]:
    for token in tokens:
        times.append(time.perf_counter())
        collector.resume()
        yield token


def _speeds(prompt_size: int, times: list[float]) -> str:
    """The first token comes from the prefill, and the second waits for the decode plan."""
    written = len(times) - 1
    prompt = f"prompt: {counted(prompt_size, 'token')}"
    reply = f"generated: {counted(written, 'token')}"
    if written > 0:
        prompt += f", {prompt_size / (times[1] - times[0]):.1f} t/s"
    if written > 2:
        reply += f", {(written - 2) / (times[-1] - times[2]):.1f} t/s"
    return f"{prompt} | {reply}"
