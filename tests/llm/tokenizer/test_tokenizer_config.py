"""Every place where a folder names its tokens and templates, as it loads and once converted."""

import json
import unicodedata

import pytest

import ggpy as gg
from ggpy.llm.convert.conversion import convert
from ggpy.llm.tokenizer import GgufTokenizer, JsonTokenizer
from ggpy.llm.tokenizer.readers import token_lists, tokenizer_json
from tests.llm import tiny, tokenizer_files, vocabularies
from tests.llm.tokenizer_files import END, NAMES, START, added, write_json

HELLO = [{"role": "user", "content": "hi"}]
NEW = 259


@pytest.fixture(params=["folder", "converted"])
def open_folder(request, tmp_path):
    def build():
        if request.param == "folder":
            return JsonTokenizer(tmp_path / "tokenizer.json")
        values = tokenizer_json.read(tmp_path / "tokenizer.json").metadata()
        values = {key: value for key, value in values.items() if value != []}
        return vocabularies.tokenizer_of(vocabularies.write(tmp_path, values))

    return build


# What tokenizer_config.json holds, the other files, and the token that the template's name gives.
NAMED_TOKENS = [
    ({"bos_token": NAMES[0]}, {}, "bos_token", START),
    ({"bos_token": added(NAMES[0], __type="AddedToken")}, {}, "bos_token", START),
    ({}, {"special_tokens_map": {"bos_token": NAMES[0]}}, "bos_token", START),
    ({"bos_token": "a"}, {"special_tokens_map": {"bos_token": added("[N]")}}, "bos_token", NEW),
    ({"pad_token": "[N]"}, {}, "pad_token", NEW),
    ({"sep_token": "[N]"}, {}, "sep_token", NEW),
    ({"turn_token": "[N]"}, {}, "turn_token", NEW),
    ({"extra_special_tokens": {"turn_token": "[N]"}}, {}, "turn_token", NEW),
    ({"extra_special_tokens": ["[N]"]}, {}, "'[N]'", NEW),
    ({"additional_special_tokens": ["[N]"]}, {}, "'[N]'", NEW),
    ({"added_tokens_decoder": {"259": added("[N]")}}, {}, "'[N]'", NEW),
    ({}, {"added_tokens": {"[N]": NEW}}, "'[N]'", NEW),
]
# transformers does not look here, and gives such a chat no start token.
ONLY_BY_ID = [
    ({}, {"config": {"bos_token_id": START}}, "bos_token", START),
    ({}, {"generation_config": {"bos_token_id": START}}, "bos_token", START),
]


def write_named(folder, config, files, expression):
    template = "{{ " + expression + " }}{{ messages[0].content }}"
    tokenizer_files.byte_pairs(folder, chat_template=template, **config)
    write_json(folder, **files)


@pytest.mark.parametrize(("config", "files", "expression", "token"), NAMED_TOKENS + ONLY_BY_ID)
def test_a_token_is_found_wherever_it_is_named(
    tmp_path, open_folder, config, files, expression, token
):
    write_named(tmp_path, config, files, expression)
    assert open_folder().encode_chat(HELLO) == [token, *b"hi"]


@pytest.mark.peer
@pytest.mark.parametrize(("config", "files", "expression", "token"), NAMED_TOKENS)
def test_transformers_finds_the_same_token(tmp_path, config, files, expression, token):
    write_named(tmp_path, config, files, expression)
    peer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    assert peer.apply_chat_template(HELLO, return_dict=False) == [token, *b"hi"]


@pytest.mark.parametrize(("config", "start"), [({"bos_token": None}, START), ({}, 1)])
def test_an_id_does_not_name_a_token_that_is_denied_or_ordinary(
    tmp_path, open_folder, config, start
):
    write_named(tmp_path, config, {"config": {"bos_token_id": start}}, "bos_token")
    assert open_folder().encode_chat(HELLO) == [*b"hi"]


def test_an_end_token_may_be_named_only_in_the_older_file(tmp_path, open_folder):
    tokenizer_files.byte_pairs(tmp_path)
    write_json(tmp_path, tokenizer_config={}, special_tokens_map={"eos_token": NAMES[0]})
    assert START in open_folder().stop_tokens


@pytest.mark.parametrize("place", ["list", "files", "processor"])
def test_the_template_for_tools_is_used_when_there_are_tools(tmp_path, open_folder, place):
    sources = {"default": "plain!", "tool_use": "{{ tools[0].name }}!", "rag": "rag!"}
    listed = [{"name": name, "template": source} for name, source in sources.items()]
    tokenizer_files.byte_pairs(tmp_path, chat_template=listed if place == "list" else None)
    if place == "processor":
        write_json(tmp_path, chat_template={"chat_template": sources})
    elif place == "files":
        (tmp_path / "chat_template.jinja").write_text(sources.pop("default"))
        (folder := tmp_path / "additional_chat_templates").mkdir()
        for name, source in sources.items():
            (folder / f"{name}.jinja").write_text(source)
    tokenizer = open_folder()
    assert tokenizer.render_chat(HELLO) == "plain!"
    assert tokenizer.render_chat(HELLO, tools=[{"name": "f"}]) == "f!"
    assert tokenizer.render_chat(HELLO, chat_template="rag") == "rag!"


def test_a_token_that_the_model_has_no_row_for_does_not_stop_a_conversion(tmp_path):
    tiny.write_llama_folder(tiny.write_tokenizer(tmp_path), *tiny.llama())
    write_json(tmp_path, tokenizer_config={"extra_special_tokens": [f"[{n}]" for n in range(99)]})
    tokenizer = vocabularies.tokenizer_of(convert(tmp_path, tmp_path / "out.gguf"))
    assert tokenizer.vocabulary == len(tiny.llama()[1]["token_embd.weight"])


def test_rwkvs_end_of_text_has_the_name_that_its_config_gives(tmp_path):
    config = {"added_tokens_decoder": {"0": added("<|end|>")}, "eos_token": "\n\n"}
    config["chat_template"] = "<|end|>{{ messages[0].content + eos_token }}"
    write_json(tmp_path, tokenizer_config=config)
    tokenizer = GgufTokenizer(token_lists.read_world(vocabularies.world_file(tmp_path, ["\n\n"])))
    assert tokenizer.encode_chat(HELLO) == [0, ord("h") + 1, ord("i") + 1, 257]


def test_text_is_composed_if_the_tokenizer_says_so(tmp_path, open_folder):
    text, path = "Việt café", tokenizer_files.byte_pairs(tmp_path)
    decomposed = unicodedata.normalize("NFD", text)
    assert open_folder().encode(decomposed) == [*decomposed.encode()]
    write_json(tmp_path, tokenizer=json.loads(path.read_text()) | {"normalizer": {"type": "NFC"}})
    assert open_folder().encode(decomposed) == [*text.encode()]
    assert tokenizer_json.read(path).metadata()["tokenizer.ggml.normalizer.nfc"] is True


def test_a_text_that_begins_with_the_start_token_gets_no_second(tmp_path, open_folder):
    tiny.write_tokenizer(tmp_path)
    assert open_folder().encode("<s>") == [262]
    assert open_folder().encode("<s><s>", add_special=False) == [262, 262]


@pytest.mark.parametrize("write", [tokenizer_files.byte_pairs, tokenizer_files.pieces])
def test_a_character_that_a_tokenizer_json_lacks_is_refused_by_name(tmp_path, write):
    path = write(tmp_path)
    text = path.read_text().replace('"<0xC3>"', '"spare"').replace(json.dumps("Ã"), '"spare"')
    path.write_text(text.replace('"byte_fallback": true', '"byte_fallback": false'))
    tokenizer = JsonTokenizer(path)
    assert tokenizer.decode(tokenizer.encode(f"b a{NAMES[1]}")).lstrip() == f"b a{NAMES[1]}"
    with pytest.raises(gg.Error, match=r"tokenizer\.json cannot spell 'é' \(U\+00E9\)"):
        tokenizer.encode("aéb")


def test_a_damaged_list_of_tokens_is_named(tmp_path):
    path = tokenizer_files.byte_pairs(tmp_path, added_tokens_decoder={str(END): {"content": 3}})
    with pytest.raises(gg.FileError, match=r"tokenizer_config\.json: its added or special tokens"):
        JsonTokenizer(path)
