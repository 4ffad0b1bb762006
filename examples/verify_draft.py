"""Speculative decoding: guess several tokens, check them in one step, and roll back the wrong ones.

    python examples/verify_draft.py HuggingFaceTB/SmolLM2-135M-Instruct "One, two, three. One,"

The guesses here are copied from earlier in the text; a small model could make them instead.
The result is that of greedy decoding, in fewer steps whenever the guesses are good.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator

import ggpy as gg
from ggpy import llm

DRAFT = 7  # with the token before them, a step of 8


def guess(text: list[int]) -> list[int]:
    """What followed the latest earlier use of the text's last three tokens, or two, or one."""
    for size in (3, 2, 1):
        for end in range(len(text) - 1, size - 1, -1):
            if text[end - size : end] == text[-size:]:
                return text[end : end + DRAFT]
    return []


def decode(model: llm.Model, prompt: list[int], count: int) -> Iterator[list[int]]:
    """Yield the tokens that each step settles, `count` in all."""
    with model.sequence(history=DRAFT) as sequence:
        settled = [int(sequence.feed(prompt).argmax())]
        text, end = prompt + settled, len(prompt) + count
        yield settled
        while len(text) < end:
            draft = guess(text)[: end - len(text) - 1]
            # Row i holds the model's own choice in the place of draft[i].
            choices = sequence.feed([text[-1], *draft], logits="all").argmax(-1).tolist()
            right = next((i for i, token in enumerate(draft) if token != choices[i]), len(draft))
            sequence.rollback(len(draft) - right)
            settled = choices[: right + 1]  # the right guesses, and one token more
            text += settled
            yield settled


def main() -> None:
    parser = argparse.ArgumentParser(description="Greedy decoding that verifies drafted tokens.")
    parser.add_argument("model", help="a file, a folder or a Hugging Face name")
    parser.add_argument("prompt")
    parser.add_argument("-n", type=int, default=64, help="tokens to generate")
    parser.add_argument("-b", "--backend")
    arguments = parser.parse_args()
    try:
        model = llm.load(arguments.model, arguments.backend)
        prompt = model.tokenizer.encode(arguments.prompt)
        steps = list(decode(model, prompt, arguments.n))
    except gg.Error as error:
        sys.exit(f"error: {error}")
    tokens = list(itertools.chain(*steps))
    print(model.tokenizer.decode(prompt + tokens))
    print(f"{len(tokens)} tokens in {len(steps)} steps", file=sys.stderr)


if __name__ == "__main__":
    main()
