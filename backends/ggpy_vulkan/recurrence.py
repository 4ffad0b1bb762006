"""The kernel of a recurrence program."""

import functools

from ggpy import BackendError, Span
from ggpy.codegen.gpu.products import products_of
from ggpy.codegen.gpu.writer import Team
from ggpy.codegen.ir.lower import lower
from ggpy.codegen.ir.program import PERIOD, ROWS, Program
from ggpy.rounding import ceil_div, power_above, power_below, round_up
from ggpy_vulkan.launch import Card, Code, Launch, Launches
from ggpy_vulkan.product import Activations, Multiplier, in_memory
from ggpy_vulkan.source import RUN, GlslWriter, Shader, filled, program_launch

MOST_TOKENS = 16
VECTORS = 7
"""A token has r, w, k, v, a, b and its output in shared memory."""
HELD_BYTES = 512
"""The weights of its matmuls that a thread keeps in registers."""


def recurrence_launches(span: Span) -> Launches:
    lowered = lower(span)
    tokens = lowered.sizes[PERIOD]

    def launches(card: Card) -> list[Launch]:
        code = _generated(lowered.program, tokens == 1, card)
        return [program_launch(code, lowered, lowered.sizes[ROWS] // tokens)]

    return launches


def _lanes(size: int, card: Card) -> int:
    """The threads for each row of the state, and of a matmul's weights."""
    if size > card.most_threads:
        raise BackendError(
            f"vulkan: a recurrence's heads of {size} need that many threads in a workgroup, "
            f"and this device allows {card.most_threads}"
        )
    room = power_below(card.most_threads // power_above(size))
    return min(8 if card.software else 4, card.subgroup, room)


def _team(padded: int, single_token: bool, card: Card) -> Team:
    """The threads that run one token's row programs."""
    if card.software:
        return Team(power_above(padded), 1, 1, "lane")
    run = 1 if single_token else RUN
    lanes = min(power_above(padded // run), max(card.subgroup, 32))
    return Team(lanes, run, ceil_div(padded, lanes * run), "lane" if run == 1 else f"lane * {run}")


@functools.lru_cache(1024)
def _generated(program: Program, single_token: bool, card: Card) -> Code:
    (part,) = program.parts
    (recur,) = part.find("recur")
    rule, (state, length, *vectors) = part.values[recur].data, part.values[recur].args
    lanes = _lanes(part.width, card)
    padded = round_up(part.width, RUN * lanes)
    team = _team(padded, single_token, card)
    shader = Shader(card, round_up(padded * lanes, max(team.lanes, card.subgroup)))
    fitting = max(card.shared_bytes * 5 // 8 // (VECTORS * padded * 4), 1)
    tile = 1 if single_token else min(shader.threads // team.lanes, fitting, MOST_TOKENS)
    shader.take(tile * VECTORS * padded)
    head = GlslWriter(shader, program, part, team, "h")
    token = head if single_token else GlslWriter(shader, program, part, team)

    products, multipliers, multiply = products_of(program, part), {}, []
    starts = [head.compute([arg for at in products for arg in part.values[at].args])]
    fetches, stages = [], []
    for at, product in products.items():
        weights, vector = map(head.name, part.values[at].args)
        held = HELD_BYTES * product.row_bytes / sum(x.row_bytes for x in products.values())
        multipliers[at] = multiplier = Multiplier(
            shader, product, f"m{at}", weights, width=part.width, lanes=lanes, columns=1, held=held
        )
        assert product.dot.vector
        fetches.append(multiplier.start())
        activations = in_memory(product, product.dot.vector, vector)
        quads = product.pieces * product.piece // RUN
        if quads <= shader.threads and not card.software:  # one trip to memory for the whole block
            start = shader.take(quads * RUN)
            own = f"const int k = 0, j = min(thread, {quads - 1});"
            starts.append(f"vec4 x{at}; {{ {own} x{at} = {activations.expression}; }}")
            stages.append(f"if (thread < {quads}) share(4 * ({start} + thread), x{at});")
            activations = Activations(f"shared_quad({start} + k / 4 + j)")
        multiply.append(multiplier.multiply(activations))
    starts += [*fetches, head.compute([state, length])]

    def shares() -> str:
        share = "if (live && k < PADDED) share(own + {} * PADDED + k, run);"
        return "\n".join(token.each_run(at, share.format(n)) for n, at in enumerate(vectors))

    before = [token.ready(part.stored + vectors), *stages, "barrier();" * bool(stages)]
    before += [*multiply, "barrier();" * bool(products)]
    before += (token.supply(at, x.result(token.safe_column)) for at, x in multipliers.items())
    before.append(token.compute(vectors, shares))
    out = f"shared_float(own + OUT * PADDED + int({token.safe_column}))"
    after = [token.supply(recur, f"done + team < tokens_seen ? {out} : 0.0")]
    after.append(token.compute(part.stored, token.stores))
    shader.headers.append(
        filled("head.comp", size=part.width, padded=padded, lanes=lanes, **rule._asdict())
    )
    source = filled(
        "recurrence.comp",
        heads=rule.heads,
        tile=tile,
        team=team.lanes,
        tokens=1 if single_token else "period",
        state=f"p{rule.state} + address({head.name(state)}) * 4",
        length=head.name(length),
        starts="\n".join(starts),
        before="\n".join(before),
        after="\n".join(after),
    )
    return shader.finish_program("recur_once" if single_token else "recur", program, source)
