"""A constrained reply follows its grammar, whatever the logits and the tokenizer."""

import json
import re

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm.sampling.sampler import Sampler
from ggpy.llm.sampling.vocabulary import ModelVocabulary
from ggpy.llm.tokenizer.runtime.json_tokenizer import JsonTokenizer
from tests.llm import tiny, tokenizer_files, vocabularies

TEXT = '{"name": "é ab", "n": 12}\n\n'
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"enum": ["é ab", "🦙"]},
        "n": {"type": "integer", "minimum": 3, "maximum": 20},
    },
    "required": ["name", "n"],
    "additionalProperties": False,
}


def from_gguf(folder, values, source=None):
    return vocabularies.tokenizer_of(vocabularies.write(folder, values), source)


TOKENIZERS = {
    "bpe": lambda x: from_gguf(x, vocabularies.byte_pairs(TEXT, "gpt-2", 4)),
    "pieces": lambda x: from_gguf(x, vocabularies.pieces_of(TEXT, np.random.default_rng(0))),
    "world": lambda x: from_gguf(x, {}, vocabularies.world_file(x, ["\n\n", "é ", '{"', "ab"])),
    "bpe.json": lambda x: JsonTokenizer(tokenizer_files.byte_pairs(x)),
    "pieces.json": lambda x: JsonTokenizer(tokenizer_files.pieces(x)),
}


def vocabulary_of(tokenizer, stop_tokens):
    """Its logits have spare rows, as many embeddings do."""
    return ModelVocabulary(tokenizer.vocabulary + 5, lambda: tokenizer, lambda: stop_tokens)


def allowed(sampler, size):
    return set(np.flatnonzero(sampler.grammar.applied(np.zeros(size, np.float32)) == 0))


@pytest.fixture
def vocabulary(tmp_path):
    return vocabulary_of(TOKENIZERS["bpe.json"](tmp_path), {ord("!"), tokenizer_files.END})


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_random_logits_give_only_what_the_grammar_allows(tmp_path, kind):
    tokenizer, random = TOKENIZERS[kind](tmp_path), np.random.default_rng(0)
    vocabulary = vocabulary_of(tokenizer, tokenizer.stop_tokens)

    def replies(**options):
        for seed in range(40):
            sampler, tokens = Sampler(vocabulary, seed=seed, **options), []
            while not sampler.is_done:
                tokens.append(sampler.choose(random.normal(size=vocabulary.size).astype("f")))
            yield "".join(tokenizer.stream(tokens, tokenizer.encode("a")))

    found = [json.loads(text) for text in replies(json_schema=SCHEMA)]
    assert {x["name"] for x in found} == {"é ab", "🦙"}
    assert all(list(x) == ["name", "n"] and 3 <= x["n"] <= 20 for x in found)
    pattern = r" [a-cé]{2,5}\n\nab <s>\."
    assert all(re.fullmatch(pattern, text) for text in replies(regex=pattern))
    gbnf = 'root ::= "(" item ")"\nitem ::= "ab" | "a b"'
    assert set(replies(grammar=gbnf)) == {"(ab)", "(a b)"}


def test_a_stop_token_is_allowed_only_where_the_grammar_may_end(vocabulary):
    sampler = Sampler(vocabulary, regex="[!01]+")
    assert allowed(sampler, vocabulary.size) == set(b"01")
    sampler.accept(ord("0"))
    assert allowed(sampler, vocabulary.size) == set(b"01") | vocabulary.stop_tokens
    assert not sampler.is_done
    sampler.accept(ord("!"))
    assert sampler.is_done


def test_masks_after_drafts_leave_the_grammar_where_it_was(vocabulary):
    grammar = Sampler(vocabulary, regex="[01][23][45]").grammar

    def letters(drafts):
        masks = [int.from_bytes(x, "little") for x in grammar.masks(drafts)]
        return [bytes(x for x in range(256) if mask >> x & 1) for mask in masks]

    assert letters(b"1245") == [b"01", b"23", b"45"]
    assert letters(b"19") == [b"01", b"23"]
    assert letters(b"") == [b"01"]
    for token in b"024":
        grammar.accept(token)
    assert letters(b"0") == [b"!"]


def test_any_json_has_bounded_white_space(vocabulary):
    sampler = Sampler(vocabulary, json_schema={})
    assert allowed(sampler, vocabulary.size) >= set(b'{["1tn')
    sampler.accept(ord("["))
    for _ in range(25):
        if spaces := allowed(sampler, vocabulary.size) & set(b" \n\t\r"):
            sampler.accept(int(min(spaces)))
    assert not spaces


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": "{"}, "json_schema: Expecting"),
        ({"json_schema": "[]"}, "json_schema: expected a JSON object"),
        ({"json_schema": {"type": "text"}}, "json_schema: .*text"),
        ({"json_schema": {"const": {1}}}, "json_schema: .*not JSON serializable"),
        ({"regex": "(a"}, "(?s)regex: .*unclosed"),
        ({"regex": 3}, "regex: expected text"),
        ({"grammar": "root ::= other"}, "grammar: .*'other' not found"),
        ({"grammar": "x", "regex": "x"}, "only one of regex and grammar"),
    ],
)
def test_a_bad_grammar_is_refused_at_once(vocabulary, options, message):
    for given in (vocabulary, None):
        with pytest.raises(gg.Error, match=message):
            Sampler(given, **options)


def test_a_model_generates_by_a_grammar_and_checks_biases(tmp_path):
    tiny.write_llama_folder(tiny.write_tokenizer(tmp_path), *tiny.llama())
    model = llm.load(tmp_path, "numpy")
    assert re.fullmatch("[a-c]{3}", "".join(model.generate("a", 3, regex="[a-c]{3}", seed=0)))
    with pytest.raises(gg.Error, match="logit_bias: a token id"):
        model.sampler([], logit_bias={model.vocabulary: 1})
