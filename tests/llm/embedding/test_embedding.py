import json

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm.convert.conversion import convert
from tests.llm import tiny
from tests.llm.embedding import tiny_bert as bert
from tests.measures import nmse

MEAN = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}


def words(count):
    return " ".join(np.random.RandomState(count).choice(list("abcde"), count))


# The counts, with [CLS] and [SEP], lie on both sides of a page and of a tile of queries.
TEXTS = ["", "Abc\u00e9d,\u200b xyz \u6c34b", *map(words, (13, 14, 15, 62, 63, 78))]


def load(source, backend="numpy", **options):
    return llm.load(source, backend, precision="exact", fallback=False, **options)


def test_texts_of_any_lengths_share_one_plan(tmp_path, backend):
    model = load(bert.write_modules(bert.folder(tmp_path), MEAN), backend)
    expected = np.stack([bert.hidden(x).mean(0) for x in TEXTS])
    assert nmse(model.embed(TEXTS), expected) < 1e-9
    assert nmse(model.embed(TEXTS[1:2]), expected[1:2]) < 1e-9
    assert {x.backend for x in model.plan(5, 2).steps} == {backend}
    assert backend == "numpy" or not model.plan().has_fixed_shapes


@pytest.mark.parametrize("texts", [["a", "b c", ""] * 86, TEXTS[-2:] * 15])
def test_more_texts_or_tokens_than_a_step_takes_keep_their_order(tmp_path, texts):
    rows = {x: bert.hidden(x)[0] for x in set(texts)}
    found = load(bert.folder(tmp_path), pooling="cls").embed(iter(texts), normalize=False)
    assert nmse(found, np.stack([rows[x] for x in texts])) < 1e-9


def test_a_gguf_brings_its_pooling_and_its_word_pieces_and_is_normalised(tmp_path):
    expected = np.stack([bert.hidden(x)[0] for x in TEXTS])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert nmse(load(bert.gguf_file(tmp_path, 2)).embed(TEXTS), expected) < 1e-9


@pytest.mark.parametrize("is_cased", [False, True])
def test_do_lower_case_is_honoured(tmp_path, is_cased):
    folder = bert.write_modules(bert.folder(tmp_path), MEAN)
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    if is_cased:
        path = folder / "tokenizer.json"
        path.write_text(path.read_text().replace('"lowercase": true', '"lowercase": false'))
    assert nmse(load(folder).embed(["AB c"])[0], bert.hidden("ab c").mean(0)) < 1e-9


def test_a_unigram_tokenizer_may_remove_a_character(tmp_path):
    description = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Replace", "pattern": {"String": "\u200b"}, "content": ""},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0], ["a", -1], ["b", -1]]},
    }
    (bert.folder(tmp_path) / "tokenizer.json").write_text(json.dumps(description))
    assert load(tmp_path, pooling="mean").tokenizer.encode("a\u200bbc") == [1, 2, 0]


def test_a_long_text_is_refused_or_on_request_cut(tmp_path):
    model = load(bert.write_modules(bert.folder(tmp_path), MEAN))
    with pytest.raises(gg.Error, match="text 1 has 81 tokens, and the context is 80"):
        model.embed(["a", words(79)])
    assert nmse(model.embed([words(79)], truncate=True)[0], bert.hidden(words(79)).mean(0)) < 1e-9
    assert model.embed([]).shape == (0, bert.WIDTH)


@pytest.mark.parametrize("query", [words(3), words(50)])
def test_a_cross_encoder_scores_pairs_and_cuts_the_longer_text(tmp_path, query):
    documents = [words(x) for x in (1, 30, 45, 50, 70, 76)]
    logits = np.array([bert.score(query, x) for x in documents])
    model = load(bert.gguf_file(tmp_path, 4))
    assert nmse(model.rerank(query, documents, truncate=True), logits) < 1e-9
    model = load(bert.folder(tmp_path, ranks=True))
    assert nmse(model.rerank(query, documents, truncate=True), 1 / (1 + np.exp(-logits))) < 1e-9
    with pytest.raises(gg.Error, match=r"document \d with the query has"):
        model.rerank(query, documents)


def test_converted_files_keep_the_pooling_the_word_pieces_and_the_scores(tmp_path):
    folder = bert.write_modules(bert.folder(tmp_path / "a"), MEAN)
    expected = np.stack([bert.hidden(x).mean(0) for x in TEXTS])
    assert nmse(load(convert(folder, tmp_path, "f32")).embed(TEXTS), expected) < 1e-9
    ranker = load(convert(bert.folder(tmp_path / "b", ranks=True), tmp_path, "f32"))
    assert ranker.rerank("a b", ["cd"]) == pytest.approx(1 / (1 + np.exp(-bert.score("a b", "cd"))))


def test_a_decoder_without_a_head_embeds_by_its_last_token(tmp_path):
    settings, weights = tiny.llama()
    headless = {name: x for name, x in weights.items() if name != "output.weight"}
    folder = tmp_path / "model"
    tiny.write_llama_folder(folder, settings, headless, tie_word_embeddings=False)
    tiny.write_tokenizer(folder)
    model = load(bert.write_modules(folder, {"pooling_mode": "lasttoken"}))
    texts, bare = ["a", "b a" * 12, "a b"], weights | {"output.weight": np.eye(64)}
    encoded = map(model.tokenizer.encode, texts)
    expected = np.stack([tiny.llama_logits(settings, bare, x, neox=True)[-1] for x in encoded])
    assert nmse(model.embed(texts), expected) < 1e-9
    converted = load(convert(folder, tmp_path, "f32"), tokenizer=folder)
    assert nmse(converted.embed(texts), expected) < 1e-9


def test_a_model_says_what_it_is_for(tmp_path):
    model, writer = load(bert.gguf_file(tmp_path, 1)), load(tiny.write(tmp_path, "llama")[0])
    for call, message in (
        (lambda: model.generate("a"), "this is an embedding model"),
        (lambda: model.logits([1]), "this is an embedding model"),
        (lambda: model.rerank("a", ["b"]), "this is an embedding model"),
        (lambda: model.embed("a"), "expected a list of texts"),
        (lambda: writer.embed(["a"]), "name no pooling"),
        (lambda: load(bert.folder(tmp_path / "a")), "name no pooling"),
        (lambda: load(bert.write_modules(tmp_path / "a", MEAN, "Dense")), "Pooling, Dense"),
        (lambda: load(bert.write_modules(tmp_path / "a", {"pooling_mode": "max"})), "not by max"),
    ):
        with pytest.raises(gg.Error, match=message):
            call()
