import gguf
import numpy as np
import pytest

from ggpy.graph.dtypes import QUANTISED
from ggpy.quant.decoders import FORMATS
from tests.weights import dequantised, random_blocks


class ArrayReader:
    """Reads many blocks at once, a block to each element."""

    def __init__(self, blocks, fields):
        parts = np.split(blocks, np.cumsum(list(fields.values()))[:-1], axis=1)
        self.fields = {name: np.ascontiguousarray(part) for name, part in zip(fields, parts)}

    def words(self, field, start, count):
        assert start % count == 0
        return list(self.fields[field].view("<u4").T[start : start + count])

    def integer(self, field):
        return self.fields[field].view(f"<u{self.fields[field].shape[1]}")[:, 0].astype("u4")

    def half(self, field):
        return self.fields[field].view("<f2")[:, 0].astype("f4")

    def real(self, word):
        return word.astype("f4")

    def from_bits(self, word):
        return word.view("f4")

    def look_up(self, word, table):
        return np.array(table, "u1")[word.view("u1")].view("u4")


@pytest.mark.parametrize("dtype", QUANTISED)
def test_the_decoder_gives_what_gguf_dequantises(dtype):
    form, block = FORMATS[dtype], QUANTISED[dtype]
    assert block == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype.upper()]]
    shape = (64, block.values)
    blocks = random_blocks(np.random.default_rng(0), dtype, shape)
    reader, decoded = ArrayReader(blocks, form.fields), []
    for at in range(form.groups):
        group = form.decode(reader, at)
        quants = np.stack(group.words, 1).view("u1").astype("f4")
        assert quants.max() < form.levels
        values = (quants - form.zero) * np.stack(group.scales, 1).repeat(32 // len(group.scales), 1)
        if group.biases:
            values += np.stack(group.biases, 1).repeat(32 // len(group.biases), 1)
        decoded.append(values)
    np.testing.assert_array_equal(np.hstack(decoded), dequantised(blocks, dtype, shape))
