"""Search the lines of a text file by meaning, with all-MiniLM-L6-v2's ONNX file.

    python examples/sentence_search.py README.md "which GPUs work?"

It needs the onnx extra. One plan serves every batch and every length of sentence.
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from ggpy import onnx

REPO = "Xenova/all-MiniLM-L6-v2"
BATCH, MAX_TOKENS = 8, 256


class Embedder:
    def __init__(self, backend: str | None = None) -> None:
        self.model = onnx.load(hf_hub_download(REPO, "onnx/model.onnx"), backend)
        self.tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(MAX_TOKENS)

    def __call__(self, sentences: list[str]) -> np.ndarray:
        """A vector of length 1 for each sentence."""
        batches = (sentences[at : at + BATCH] for at in range(0, len(sentences), BATCH))
        vectors = np.concatenate([self._summed(batch) for batch in batches])
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    def _summed(self, sentences: list[str]) -> np.ndarray:
        encoded = self.tokenizer.encode_batch(sentences)
        ids = np.array([x.ids for x in encoded])
        mask = np.array([x.attention_mask for x in encoded])
        out = self.model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
        return out["last_hidden_state"].sum(axis=1, where=mask[..., None] > 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("query")
    parser.add_argument("-b", "--backend")
    args = parser.parse_args()
    lines = [line for line in args.file.read_text("utf-8").splitlines() if line.strip()]
    vectors = Embedder(args.backend)([args.query, *lines])
    scores = vectors[1:] @ vectors[0]
    for at in np.argsort(-scores)[:5]:
        print(f"{scores[at]:.2f}  {lines[at]}")


if __name__ == "__main__":
    main()
