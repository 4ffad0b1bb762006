"""A plan's decisions, as text."""

from collections import Counter
from collections.abc import Sequence

from ggpy.schedule.step import Step

OPS_COLUMN = 48


def explain(steps: Sequence[Step]) -> str:
    backend_width = max((len(step.backend) for step in steps), default=0)
    pattern_width = max((len(step.pattern or "-") for step in steps), default=0)
    lines = []
    for at, step in enumerate(steps):
        cost = f"{step.seconds * 1e6:.1f} us"
        if step.pattern:
            cost += f" (unfused {step.unfused_seconds * 1e6:.1f})"
        lines.append(
            f"{at:4}  {step.backend:{backend_width}}  {step.pattern or '-':{pattern_width}}  "
            f"{' '.join(step.ops):{OPS_COLUMN}}  {cost}  {step.note or ''}".rstrip()
        )
        for refusal, count in Counter(step.refusals).items():
            times = f" {count} times" if count > 1 else ""
            ops = " ".join(refusal.ops) if len(refusal.ops) <= 8 else f"{len(refusal.ops)} ops"
            lines.append(f"        refused {refusal.pattern} ({ops}){times}: {refusal.reason}")
    fused, unfused = (sum(x) for x in zip((0, 0), *((s.seconds, s.unfused_seconds) for s in steps)))
    lines.append(
        f"{sum(len(step.ops) for step in steps)} ops in {len(steps)} steps, "
        f"estimated at {fused * 1e6:.1f} us (unfused {unfused * 1e6:.1f})"
    )
    return "\n".join(lines)
