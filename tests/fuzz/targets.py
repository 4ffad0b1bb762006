"""Each parser as a function of a script, which damages a sound file and then uses it.

A target is made once from a folder. It may raise `gg.Error`, and nothing else.
"""

import io
import re
import shutil
import struct
import zipfile
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

import ggpy as gg
from ggpy import llm
from ggpy.formats import encodings, torch_archive
from ggpy.llm import reading
from ggpy.llm.engine import saving
from ggpy.llm.models import rwkv
from ggpy.llm.tokenizer import open_tokenizer
from ggpy.llm.tokenizer.readers import search
from ggpy.runtime import tuning
from ggpy_tools.perplexity import logits_file
from tests.formats.pth_writer import write_pth
from tests.formats.writers import write_folder, write_gguf, write_rwkv_cpp
from tests.fuzz.edits import NUMBERS, REALS, edit_bytes, edit_json
from tests.llm import hybrids, tiny, tiny_rwkv, vocabularies

TEXT = "a b, é🦙<s>\n"


def run_model(path):
    """Some mistakes in a file show only when its graph is built."""
    llm.load(path, "numpy", fuse=False).logits([0, 0])


def run_tokenizer(tokenizer):
    tokenizer.decode(tokenizer.encode(TEXT))
    list(tokenizer.stream(range(min(tokenizer.vocabulary, 300))))
    tokenizer.encode_chat([{"role": "user", "content": TEXT}])


def gguf_parts(path):
    """The bytes, the header's places and its fields, as the reference reader finds them."""
    reader, fields = gguf.GGUFReader(path), []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]:
        starts = field.offset + np.cumsum([0, *(part.nbytes for part in field.parts[:-1])])
        # The settings are few beside the tensors, and decide more.
        fields += starts[:8].tolist() + starts[-1:].tolist() * (12 if field.types else 0)
    return path.read_bytes(), range(reader.data_offset), fields


def sound_ggufs(folder):
    paths = [tiny.write(folder, name)[0] for name in ("llama", "rwkv7")]
    rwkv6 = write_pth(folder / "6.pth", tiny_rwkv.checkpoint("6"))
    checkpoint = reading.read(rwkv6)
    tensors = {name: encodings.to_f32(x) for name, x in checkpoint.tensors.items()}
    paths.append(write_gguf(folder / "6.gguf", "rwkv6", checkpoint.settings.values, tensors))
    for name in hybrids.CONFIGS:
        (folder / name).mkdir()
        paths.append(hybrids.write(folder / name, *hybrids.make(name)))
    return paths


def settings_read_by(*packages):
    """The keys in their source. Most are optional, so that no sound file would lead to them."""
    paths = [path for each in packages for path in Path(each.__file__).parent.rglob("*.py")]
    asked = re.compile(r'\.(?:size|positive|get|allow_only|of_layer|section)\(\s*"([\w.]+)"')
    return sorted({key for path in paths for key in asked.findall(path.read_text())})


def gguf_settings(folder):
    """Sound files whose settings or tensors make no model."""
    sound = list(map(reading.read, sound_ggufs(folder)))
    keys = settings_read_by(llm.models, llm.layers)
    values = [x for x in NUMBERS if -(2**31) < x < 2**32] + REALS
    values += [True, False, "yarn", "linear", "neox", [0], [1, 0, 2], [0.5] * 4, ["a"]]

    def target(script):
        source = script.one_of(sound)
        stored = source.settings.values.items()
        prefix = source.settings.prefix
        settings = {key.removeprefix(prefix): x for key, x in stored if key.startswith(prefix)}
        tensors = {name: encodings.to_f32(x) for name, x in source.tensors.items()}
        if script.below(3):
            for _ in script.edits():
                settings[script.one_of([*keys, *settings])] = script.one_of(values)
        else:
            tensors = misshapen(script, tensors)
        path = folder / "model.gguf"
        path.unlink(missing_ok=True)
        run_model(write_gguf(path, source.architecture, settings, tensors))

    return target


def gguf_header(folder):
    sound, path = list(map(gguf_parts, sound_ggufs(folder))), folder / "model.gguf"

    def target(script):
        run_model(replaced(path, edit_bytes(script, *script.one_of(sound))))

    return target


def gguf_vocabulary(folder):
    pairs = vocabularies.byte_pairs(TEXT, "gpt-2", 3)
    world = {key: pairs[key] for key in ("tokens", "token_type")} | {"model": "rwkv"}
    template = {"tokenizer.chat_template": tiny.TEMPLATE}
    kinds = [pairs, vocabularies.pieces({"a": 0, "▁": -1, "▁a": -2}), world]
    sound = [gguf_parts(vocabularies.write(folder, kind | template)) for kind in kinds]

    def target(script):
        path = replaced(folder / "model.gguf", edit_bytes(script, *script.one_of(sound)))
        run_tokenizer(vocabularies.tokenizer_of(path))

    return target


def rwkv_cpp(folder):
    sound, path = [], folder / "model.bin"
    for version in tiny_rwkv.VERSIONS:
        raw = torch_archive.read(write_pth(path, tiny_rwkv.checkpoint(version)))
        kept = {name: rwkv.for_inference(x, int(version[0]), name) for name, x in raw.items()}
        tensors = {name: encodings.to_f32(x) for name, x in kept.items()}
        data = write_rwkv_cpp(path, tiny.VOCABULARY, tiny_rwkv.WIDTH, 2, tensors).read_bytes()
        places, fields, at = list(range(24)), list(range(0, 24, 4)), 24
        for name, x in tensors.items():
            numbers = 12 + 4 * x.ndim
            places += range(at, at + numbers + len(name))
            fields += range(at, at + numbers, 4)
            at += numbers + len(name) + x.nbytes
        sound.append((data, places, fields))
    return lambda script: run_model(replaced(path, edit_bytes(script, *script.one_of(sound))))


def rwkv_shapes(folder):
    """Sound archives whose tensors are missing or misshapen."""
    sound = list(map(tiny_rwkv.checkpoint, tiny_rwkv.VERSIONS))

    def target(script):
        tensors = misshapen(script, script.one_of(sound))
        (folder / "model.pth").unlink(missing_ok=True)
        run_model(write_pth(folder / "model.pth", tensors))

    return target


def pth(folder):
    path = folder / "model.pth"
    data = write_pth(path, tiny_rwkv.checkpoint("7")).read_bytes()
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
        places = [*range(64), *range(archive.start_dir, len(data)), *range(len(data))[-22:]]

    def target(script):
        if not script.below(3):
            return run_model(replaced(path, edit_bytes(script, data, places)))
        pickled, packed = edit_bytes(script, members["model/data.pkl"]), io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:  # with a checksum that matches
            for name, content in (members | {"model/data.pkl": pickled}).items():
                archive.writestr(name, content)
        return run_model(replaced(path, packed.getvalue()))

    return target


def safetensors_folder(folder):
    sound = [tiny.write_llama_folder(folder / "llama", *tiny.llama(), rope_scaling=LLAMA3)]
    sound += [write_folder(folder / name, *hybrids.make(name), 2) for name in hybrids.CONFIGS]
    keys = settings_read_by(llm.models, llm.checkpoint)

    def target(script):
        source, copy = script.one_of(sound), folder / "model"
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(source, copy)
        path = script.one_of([*sorted(copy.iterdir()), *[copy / "config.json"] * 4])
        data = path.read_bytes()
        if path.suffix == ".json":
            data = edit_json(script, data, keys)
        elif script.below(4):
            data = safetensors.numpy.save(misshapen(script, safetensors.numpy.load(data)))
        else:
            data = edit_safetensors_header(script, data)
        replaced(path, data)
        run_model(copy)

    return target


def tokenizer_files(folder):
    checkpoint = reading.read(tiny.write(folder, "llama")[0])
    tiny.write_tokenizer(folder)
    paths = [folder / "tokenizer.json", folder / "tokenizer_config.json"]
    sound = {x: x.read_bytes() for x in [*paths, vocabularies.world_file(folder, ["ab", "é"])]}

    def target(script):
        for path, data in sound.items():
            replaced(path, data)
        path = script.one_of([*sound, paths[0]])
        replaced(path, (edit_json if path in paths else edit_bytes)(script, sound[path]))
        source = paths[0] if path in paths else path
        if script.below(2):  # as `ggpy convert` reads it
            search.find_vocabulary(checkpoint, source).metadata()
        run_tokenizer(open_tokenizer(checkpoint, source))

    return target


def saved_sequence(folder):
    model = llm.load(hybrids.write(folder, *hybrids.make("qwen35")), "numpy", fuse=False)
    path = folder / "saved"
    with model.sequence(history=3) as sequence:
        for tokens in ([1, 2, 3], [4], [5]):
            sequence.feed(tokens)
        sequence.save(path)
    data = path.read_bytes()
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata, arrays = file.metadata(), safetensors.numpy.load(data)

    def target(script):
        header, held, kind = metadata["header"], arrays, script.below(4)
        if kind == 0:
            replaced(path, edit_safetensors_header(script, data))
        else:
            if kind == 1:
                held = misshapen(script, arrays)
            else:
                header = edit_json(script, header.encode()).decode(errors="replace")
            forged = metadata | {"header": header, "checksum": saving._checksum(header, held)}
            replaced(path, safetensors.numpy.save(held, forged))
        with model.restore(path) as sequence:
            sequence.rollback(1)
            sequence.feed([0])

    return target


def tuning_file(folder):
    """A damaged one is ignored with a notice."""
    sound = (Path(__file__).parents[1] / "schedule" / "tuning-1.json").read_bytes()
    vectors = [gg.input("x", (1, 8, 2, 64))] * 6
    node, _ = gg.rwkv_wkv7(*vectors, gg.input("state", (1, 2, 64, 64)))

    def target(script):
        if stored := tuning._parsed(folder, edit_json(script, sound)):
            assert (stored.seconds(node, "fast", "chunked", 1e-6) or 0) >= 0

    return target


def saved_logits(folder):
    path = folder / "logits"
    with logits_file.saving(path, np.arange(8).reshape(2, 4), 9) as save:
        for _ in range(2):
            save(np.linspace(-9, -1, 9))
    data = path.read_bytes()

    def target(script):
        saved = logits_file.Saved(replaced(path, edit_bytes(script, data, fields=(8, 12, 16))))
        list(saved.predict(len(saved.chunks) - 1))

    return target


def misshapen(script, tensors):
    tensors = dict(tensors)
    for _ in script.edits():
        name = script.one_of(sorted(tensors))
        x = tensors.pop(name)
        other = tensors[script.one_of(sorted(tensors))] if tensors else x
        sizes = [script.one_of(NUMBERS[:14]) for _ in range(script.below(4))]
        kind = script.one_of(["f2", "i8", "f4"])
        changed = [x.T, x[None], x[..., None], x.ravel(), other, np.ones(sizes, "f4")]
        changed += [x[1:], x[..., 1:], x[..., ::2], np.concatenate([x, x])] if x.ndim else []
        if choice := script.below(len(changed) + 2):
            with np.errstate(all="ignore"):
                tensors[name] = np.array([*changed, x.astype(kind)][choice - 1], order="C")
        if not tensors:
            break
    return tensors


def edit_safetensors_header(script, data):
    end = 8 + struct.unpack_from("<Q", data)[0]
    if not script.below(3):
        return edit_bytes(script, data, range(end), fields=[0])
    header = edit_json(script, data[8:end])
    return struct.pack("<Q", len(header)) + header + data[end:]


def replaced(path, data):
    """A new file, as the old one may still be mapped."""
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return path


LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3["original_max_position_embeddings"] = 64
TARGETS = {
    make.__name__: make
    for make in (
        gguf_header,
        gguf_settings,
        gguf_vocabulary,
        rwkv_cpp,
        rwkv_shapes,
        pth,
        safetensors_folder,
        tokenizer_files,
        saved_sequence,
        tuning_file,
        saved_logits,
    )
}
