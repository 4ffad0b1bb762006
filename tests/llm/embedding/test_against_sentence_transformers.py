import numpy as np
import pytest

from ggpy import llm

pytestmark = pytest.mark.peer

TEXTS = [
    "The Nile is the longest river in Africa.",
    "",
    "Caf\u00e9 na\u00efve\u200b \u6c34\u66dc\u65e5 \U0001f642 don't [SEP] unaffable\tTABS\n",
    " ".join(f"Sentence {n} of a long report on rivers." for n in range(90)),
]


@pytest.mark.parametrize("size", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_minilm_has_its_embeddings(size):
    from sentence_transformers import SentenceTransformer

    name = f"sentence-transformers/{size}"
    found = llm.load(name, "cpu", precision="exact").embed(TEXTS, truncate=True)
    expected = SentenceTransformer(name, device="cpu").encode(TEXTS)
    np.testing.assert_allclose(found, expected, atol=2e-6)


def test_a_cross_encoder_has_its_scores():
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Which river is the longest?"
    found = llm.load(name, "cpu", precision="exact").rerank(query, TEXTS, truncate=True)
    expected = CrossEncoder(name, device="cpu").predict([(query, x) for x in TEXTS])
    np.testing.assert_allclose(found, expected, atol=5e-5)
