import gguf
import numpy as np
import pytest

from ggpy.graph.dtypes import QUANTISED
from ggpy.quant.arrays import ArrayReader, decoded
from ggpy.quant.decoders import FORMATS
from tests.weights import dequantised, random_blocks


@pytest.mark.parametrize("dtype", QUANTISED)
def test_the_decoder_gives_the_values_that_the_format_defines(dtype):
    shape = (2000, QUANTISED[dtype].values)
    blocks = random_blocks(np.random.default_rng(0), dtype, shape)
    np.testing.assert_array_equal(decoded(blocks, dtype), dequantised(blocks, dtype, shape))


class PermutingReader(ArrayReader):
    can_permute = True

    def permuted(self, word, table):
        return np.array(table, "u1")[word[:, None] >> np.arange(0, 16, 4) & 15].view("u4")[:, 0]

    def look_up_nibbles(self, word, table):
        return [self.look_up(word >> shift & 0x0F0F0F0F, table) for shift in (0, 4)]


@pytest.mark.parametrize("dtype", ["iq2_xxs", "iq2_xs", "iq2_s", "iq4_xs", "nvfp4"])
def test_so_does_the_one_that_permutes(dtype):
    shape = (2000, QUANTISED[dtype].values)
    blocks = random_blocks(np.random.default_rng(0), dtype, shape)
    expected = dequantised(blocks, dtype, shape)
    np.testing.assert_array_equal(decoded(blocks, dtype, PermutingReader), expected)


def test_every_scale_of_nvfp4_is_ggufs():
    blocks = np.full((256, 36), 0x71, np.uint8)
    blocks[:, :4] = np.arange(256)[:, None]
    np.testing.assert_array_equal(decoded(blocks, "nvfp4"), dequantised(blocks, "nvfp4", (256, 64)))


def test_every_type_that_gguf_decodes_has_a_decoder_and_its_size():
    for kind, block in gguf.GGML_QUANT_SIZES.items():
        if block[0] > 1 and (hasattr(gguf.quants, kind.name) or kind.name.lower() in FORMATS):
            assert QUANTISED[kind.name.lower()] == block
