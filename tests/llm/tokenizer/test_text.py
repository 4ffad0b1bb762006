"""Tokenizers, chat templates and generation."""

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm.tokenizer import GgufTokenizer, JsonTokenizer
from ggpy.llm.tokenizer.readers import token_lists
from ggpy.llm.tokenizer.runtime.streaming import TextStream
from tests.llm import tiny

START, END, SPACE_A, SPACE_B = 262, 263, 259, 260
HELLO = [{"role": "user", "content": "hi"}]


def make_tokenizer(folder, template=tiny.TEMPLATE):
    return JsonTokenizer(tiny.write_tokenizer(folder, template) / "tokenizer.json")


def greedy(prompt, count):
    settings, weights = tiny.llama()
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(tiny.llama_logits(settings, weights, tokens, neox=True)[-1].argmax()))
    return tokens[len(prompt) :]


def load(folder, config=None, **options):
    tiny.write_llama_folder(folder, *tiny.llama(), **(config or {}))
    return llm.load(folder, "numpy", precision="exact", **options)


def test_encoding_adds_the_start_token_and_never_truncates(tmp_path):
    tokenizer = make_tokenizer(tmp_path)
    tokens = [START, SPACE_A, SPACE_B, *"é".encode(), END]
    assert tokenizer.encode("a bé</s>") == tokens
    assert tokenizer.encode("a " * 2000 + "bé</s>") == [START, *[SPACE_A] * 2000, *tokens[2:]]
    assert tokenizer.decode(np.array(tokens[1:])) == "a bé</s>"
    assert tokenizer.decode(tokens, skip_special=True) == "a bé"


@pytest.mark.parametrize("kind", ["json", "bytes"])
def test_a_character_that_spans_tokens_is_streamed_whole(tmp_path, kind):
    of_bytes = GgufTokenizer(token_lists.of_bytes(tmp_path))
    tokenizer = make_tokenizer(tmp_path) if kind == "json" else of_bytes
    tokens = list("x🦙é🦙".encode())
    assert list(tokenizer.stream(tokens)) == ["x", "🦙", "é", "🦙"]
    assert list(tokenizer.stream(tokens[:-1])) == ["x", "🦙", "é"]
    assert list(tokenizer.stream(tokens[3:], before=tokens[:3])) == ["🦙", "é", "🦙"]


def test_streaming_keeps_the_spaces_between_words(tmp_path):
    tokenizer = make_tokenizer(tmp_path)
    assert list(tokenizer.stream([SPACE_A, START, SPACE_B])) == ["a", " b"]
    assert list(tokenizer.stream([SPACE_B], before=[START, SPACE_A])) == [" b"]
    assert list(tokenizer.stream([SPACE_B], before=[SPACE_A, *[END] * 50])) == [" b"]


@pytest.mark.parametrize("cut", range(1, 8))
def test_a_stream_decodes_only_the_end_of_a_long_prompt(tmp_path, cut):
    tokenizer, sizes = make_tokenizer(tmp_path), []
    tokens = [SPACE_A] * 500 + list("é🦙é🦙".encode())

    def decode(ids):
        sizes.append(len(ids))
        return tokenizer.decode(ids, skip_special=True)

    stream = TextStream(decode, tokens[:-cut], ())
    expected = "🦙" if cut < 5 else "é🦙" if cut < 7 else "🦙é🦙"
    assert "".join(map(stream.add, tokens[-cut:])) == expected
    assert max(sizes) < 50


def test_a_chat_goes_through_the_template_without_a_second_start_token(tmp_path):
    tokenizer = make_tokenizer(tmp_path, "{{ bos_token }}" + tiny.TEMPLATE)
    assert tokenizer.decode(tokenizer.encode_chat(HELLO)) == "<s>[user]hi</s>[assistant]"


def test_templates_have_transformers_helpers_and_their_own_file_wins(tmp_path):
    source = "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}"
    (tmp_path / "chat_template.jinja").write_text(source + "{% break %}{% endfor %}")
    text = make_tokenizer(tmp_path).chat_template.render([{"role": "<é>", "content": ""}] * 2)
    assert text == '{"role": "<é>", "content": ""}'


def test_the_default_among_named_templates_is_used(tmp_path):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes!"}]
    assert make_tokenizer(tmp_path, named).chat_template.render(HELLO) == "yes!"


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        ("{{ messages.__class__.__name__ }}", HELLO, "unsafe"),
        ("{{ messages.pop() }}", HELLO, "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", HELLO, "roles must alternate"),
        ("{# nothing #}", HELLO, "it gave no text"),
        ("{% for %}", HELLO, "tokenizer_config.json: the chat template failed"),
        ("{{ '%c' % 55296 }}", HELLO, "tokenizer_config.json: .* not valid Unicode"),
        (
            "{{ messages[0].content }}",
            [{"role": "user", "content": "\ud800"}],
            "^chat: a message is not valid Unicode",
        ),
        (tiny.TEMPLATE, [{"text": "hi"}], "expected a list of"),
        (tiny.TEMPLATE, [{"role": "user", "content": print}], "only what JSON can"),
        ("vicuna-orca", HELLO, "'vicuna-orca' is a name"),
        (None, HELLO, "no chat template"),
    ],
)
def test_a_bad_template_or_chat_is_an_error(tmp_path, template, messages, message):
    with pytest.raises(gg.Error, match=message):
        make_tokenizer(tmp_path, template).encode_chat(messages)


def test_greedy_generation_follows_the_true_logits_until_an_end_token(tmp_path):
    expected = greedy([1, 2, 3], 8)
    assert list(load(tmp_path).generate_tokens([1, 2, 3], 8, temperature=0)) == expected
    model = load(tmp_path, {"eos_token_id": [expected[5]]})
    stopped = list(model.generate_tokens([1, 2, 3], 8, temperature=0))
    assert stopped == expected[: expected.index(expected[5])]


def test_generation_stops_with_a_notice_when_the_context_is_full(tmp_path, caplog):
    tokens = load(tmp_path, context=6).generate_tokens([1, 2, 3], None, temperature=0)
    assert list(tokens) == greedy([1, 2, 3], 4)
    assert "context of 6 tokens is full" in caplog.text


def test_a_huge_text_is_not_refused_if_its_tokens_fit(tmp_path):
    model = load(tiny.write_tokenizer(tmp_path), context=1000)
    with pytest.raises(gg.Error, match=r"about 40\d\d\d more do not fit in 1000"):
        model.request("c" * 40000)
    dropping = tiny.TEMPLATE.replace("in messages", "in messages[-1:]")
    model = load(tiny.write_tokenizer(tmp_path, dropping), context=1000)
    assert len(model.request([{"role": "user", "content": "c" * 40000}, *HELLO]).prompt) < 30


def test_generate_takes_text_ids_or_messages(tmp_path):
    model = load(tiny.write_tokenizer(tmp_path))
    chat = model.tokenizer.encode("[user]hi</s>[assistant]", add_special=False)
    for prompt, ids in [("a b", [START, SPACE_A, SPACE_B]), ([5, 6], [5, 6]), (HELLO, chat)]:
        expected = "".join(model.tokenizer.stream(greedy(ids, 12), () if ids is chat else ids))
        assert expected
        assert "".join(model.generate(prompt, max_tokens=12, temperature=0)) == expected


def test_a_model_without_a_tokenizer_takes_ids_and_can_borrow_one(tmp_path):
    path, _ = tiny.write(tmp_path, "llama")
    model = llm.load(path, "numpy")
    assert len(list(model.generate_tokens([1], 3))) == 3
    with pytest.raises(gg.FileError, match=r"llama\.gguf: no tokenizer"):
        model.generate("a")
    borrowed = llm.load(path, "numpy", tokenizer=tiny.write_tokenizer(tmp_path))
    assert borrowed.tokenizer.encode("a") == [START, SPACE_A]


def test_a_damaged_tokenizer_is_named_when_text_is_asked_for(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": 3}')
    model = load(tmp_path)
    with pytest.raises(gg.FileError, match=r"tokenizer\.json: not a usable tokenizer"):
        model.generate("a")
