"""Damage, described by a script of bytes.

A model's file is nearly all weights, in which a change finds nothing. So a fuzzer's input is not
the file, but a few edits to the parts of a sound one that are parsed.
"""

import json
import struct

MOST_EDITS = 6
NUMBERS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 12, 31, 32, 33, 63, 64, 65, 96, 128, 255, 256, 4096, 65536]
NUMBERS += [2**20, 2**24 + 1, 2**30, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, -1, -(2**63)]
REALS = [0.0, -1.0, 0.5, 1e-45, 3e38, float("inf"), float("nan")]
VALUES = [*NUMBERS, *REALS, 10**30, 1e308, None, True, False, "", "a", "\0", "\ud800", "../a"]
VALUES += [[], [[]], [0], [-1, 2**40], ["a"], [None], {}, {"a": 1}, {"type": "Sequence"}]


class Script:
    """Past its end it gives zeros."""

    def __init__(self, data):
        self._data = data

    def below(self, stop):
        size = (max(stop - 1, 1).bit_length() + 7) // 8
        taken, self._data = self._data[:size], self._data[size:]
        return int.from_bytes(taken, "little") % max(stop, 1)

    def one_of(self, options):
        return options[self.below(len(options))]

    def edits(self):
        """A turn for each edit: one, mostly."""
        return range(max(self.below(2 * MOST_EDITS) - MOST_EDITS + 1, 1))


def edit_bytes(script, data, places=None, fields=()):
    """`places` are the offsets worth changing, and `fields` those at which a number starts."""
    data, places = bytearray(data), places or range(len(data))
    for _ in script.edits():
        at = script.one_of(fields if fields and script.below(2) else places)
        match script.below(10):
            case 0 | 1:
                data[at : at + 1] = bytes([script.below(256)])
            case 2 | 3 | 4 | 5:
                size = script.one_of([4, 4, 8])
                number = script.one_of(NUMBERS) % 256**size
                data[at : at + size] = number.to_bytes(size, "little")
            case 6:
                data[at : at + 4] = struct.pack("<f", script.one_of(REALS))
            case 7:
                start, size = script.one_of(places), script.below(32)
                data[at : at + size * script.below(2)] = data[start : start + size]
            case 8:
                del data[at : at + script.below(32)]
            case 9:
                del data[at:]
    return bytes(data)


def edit_json(script, text, keys=()):
    """Mostly still JSON, with values replaced, dropped, moved, or added under one of `keys`."""
    if not script.below(8):
        return edit_bytes(script, text)
    document = json.loads(text)
    for _ in script.edits():
        holder, key = _some_place(script, document)
        if key is None:
            break
        match script.below(8):
            case 2 | 3 if keys and isinstance(holder, dict):
                holder[script.one_of(keys)] = json.loads(json.dumps(script.one_of(VALUES)))
            case 0:
                del holder[key]
            case 1:
                other, its_key = _some_place(script, document)
                holder[key] = json.loads(json.dumps(other[its_key]))
            case _:
                holder[key] = json.loads(json.dumps(script.one_of(VALUES)))
    return json.dumps(document).encode()


def _some_place(script, holder):
    while holder:
        key = script.one_of(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not isinstance(holder[key], dict | list) or not holder[key] or not script.below(5):
            return holder, key
        holder = holder[key]
    return holder, None
