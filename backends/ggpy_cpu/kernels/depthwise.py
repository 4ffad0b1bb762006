"""A depthwise convolution with the channels last. An item is a row of the result.

A tile of neighbouring results stays in registers, so one load serves all the taps that meet it.
"""

from ggpy_cpu.kernels.vector.code import Code, Pointer, Variable

TILE = 8


def depthwise(code: Code, channels: int, taps: int, stride: int, dilation: int) -> None:
    """`taps`, `stride` and `dilation` are those along a row."""
    items, field = code.items(), code.field
    x, weights, out = (code.buffer(name, "f32") for name in ("x", "weights", "out"))
    height, width, columns = map(field, ("height", "width", "columns"))
    margin = code.scratch(code.lanes)
    margin.store(code.zeros())
    meetings: dict[int, list[tuple[int, int]]] = {}  # a result and a tap, by the input's column
    for result in range(TILE):
        for tap in range(taps):
            meetings.setdefault(result * stride + tap * dilation, []).append((result, tap))

    for item in code.loop(*items):
        image, row = divmod(item, field("rows"))
        top = row * field("row_stride") - field("above")
        for first, count in code.blocks(columns, TILE):
            left = first * stride - field("left")
            for channel, lanes in code.static_blocks(channels, code.lanes):
                totals = [Variable(code.zeros(lanes)) for _ in range(TILE)]
                for down in code.loop(0, field("row_taps")):
                    y = top + down * field("row_dilation")
                    with code.when((y >= 0) & (y < height)):
                        source = x.at(((image * height + y) * width + left) * channels + channel)
                        factors = weights.at(down * (taps * channels) + channel)
                        for column, pairs in sorted(meetings.items()):
                            is_inside = (left + column >= 0) & (left + column < width)
                            own = source.at(column * channels).address
                            value = Pointer(is_inside.select(own, margin.address), "f32").load(
                                lanes
                            )
                            for result, tap in pairs:
                                factor = factors.at(tap * channels).load(lanes)
                                totals[result].value = value.fma(factor, totals[result].value)
                target = out.at((item * columns + first) * channels + channel)
                for result, total in enumerate(totals):
                    with code.when(count > result):
                        target.at(result * channels).store(total.value)
