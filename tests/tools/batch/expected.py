"""What the tiny Llama gives for a row, from float64 NumPy."""

import numpy as np

from tests.llm import tiny

START, SPACE, END = 262, 256, 263
_MODEL = tiny.llama()


def numbered(count):
    """Rows of token ids, of several lengths."""
    return [{"id": n, "prompt": tiny.TOKENS[n : n + 1 + n % 4]} for n in range(count)]


def greedy(ids, count):
    reply = []
    while len(reply) < count:
        token = int(tiny.llama_logits(*_MODEL, ids + reply, neox=True)[-1].argmax())
        if token == END:
            break
        reply.append(token)
    return reply


def generated(rows, count):
    replies = [greedy(row["prompt"], count) for row in rows]
    return [
        {"line": line, "id": row["id"], "output_ids": reply, "tokens": len(reply)}
        | {"finish": "length" if len(reply) == count else "stop"}
        for line, (row, reply) in enumerate(zip(rows, replies), 1)
    ]


def logprobs(ids):
    logits = tiny.llama_logits(*_MODEL, ids, neox=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def logprob(ids, first):
    table = logprobs(ids)
    return sum(table[at - 1, ids[at]] for at in range(first, len(ids)))


def _chat(*contents):
    roles = ["user", "assistant"]
    return {"messages": [{"role": x, "content": text} for x, text in zip(roles, contents)]}


# The flags of the jobs in version-1-*.progress, which ggpy 0.1 wrote; the rows that mean the same
# today; and those that do not.
OLD_JOBS = {
    "replies": (
        "-n 12 --seed 1",
        [{"prompt": "a b", "label": 1}, _chat("b"), {"prompt": [5]}],
        [
            {"prompt": "a", "max_tokens": 2},
            {"prompt": "a", "logit_bias": {"5": 9}},
            _chat([{"type": "text", "text": "a"}]),
            {"prompt": "a</s>b"},
        ],
    ),
    "scores": (
        "--score",
        [{"text": "a</s>b"}, _chat("a") | {"completion": "b"}],
        [_chat("a", "b"), {"prompt": "a", "Completion": "b"}],
    ),
}
