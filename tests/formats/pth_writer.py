"""Archives as `torch.save` writes them, made without torch."""

import json
import pickle
import zipfile

STORAGES = {"float32": "Float", "float16": "Half", "bfloat16": "BFloat16", "int64": "Long"}


def plain(value):
    """The opcodes that push a value."""
    return pickle.dumps(value, 2)[2:-1]


def call(module, name, *arguments):
    return f"c{module}\n{name}\n(".encode() + b"".join(arguments) + b"tR"


def view(key, storage, offset, shape, strides):
    kind = f"ctorch\n{STORAGES[storage.dtype.name]}Storage\n".encode()
    parts = [plain("storage"), kind, plain(key), plain("cpu"), plain(storage.size)]
    reference = b"(" + b"".join(parts) + b"tQ"
    layout = map(plain, (offset, shape, strides, False))
    hooks = call("collections", "OrderedDict")
    return call("torch._utils", "_rebuild_tensor_v2", reference, *layout, hooks)


def write_archive(path, entries, storages, compression=zipfile.ZIP_STORED):
    """`entries` has the opcodes of each value in the dictionary."""
    items = b"".join(plain(name) + opcodes for name, opcodes in entries.items())
    with zipfile.ZipFile(path, "w", compression) as archive:
        pickled = b"\x80\x02" + call("collections", "OrderedDict") + b"(" + items + b"u."
        archive.writestr("model/data.pkl", pickled)
        for key, storage in storages.items():
            archive.writestr(f"model/data/{key}", storage.tobytes())
    return path


def write_pth(path, tensors):
    entries = {
        name: view(name, x, 0, x.shape, tuple(stride // x.itemsize for stride in x.strides))
        for name, x in tensors.items()
    }
    return write_archive(path, entries, tensors)


def write_bin_folder(folder, config, tensors, shards=1):
    """As transformers saved a model before safetensors."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        write_pth(folder / "pytorch_model.bin", tensors)
        return folder
    files = [f"pytorch_model-{index + 1:05}-of-{shards:05}.bin" for index in range(shards)]
    for index, file in enumerate(files):
        write_pth(folder / file, dict(list(tensors.items())[index::shards]))
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder
