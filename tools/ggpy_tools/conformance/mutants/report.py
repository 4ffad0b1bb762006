"""The report of `ggpy test-ops mutants`."""

from collections import Counter
from collections.abc import Iterable

from ggpy.errors import Error
from ggpy_tools.conformance.mutants.hunt import Verdict

REQUIRED_SHARE = 0.98


def report(by_op: Iterable[list[Verdict]]) -> bool:
    """Print each op's survivors as they come, and then the shares. True if enough were caught."""
    total: Counter[str] = Counter()
    caught: Counter[str] = Counter()
    for verdicts in filter(None, by_op):
        total.update(x.kind for x in verdicts)
        caught.update(x.kind for x in verdicts if x.caught)
        lines = [f"{verdicts[0].op}: {sum(x.caught for x in verdicts)}/{len(verdicts)} caught"]
        for x in verdicts:
            if not x.caught:
                lines += [f"  SURVIVED [{x.kind}] {x.fault}", f"    wrong for: {x.witness}"]
                lines += [f"    not caught: {x.reason}"]
        print("\n".join(lines), flush=True)
    if not total:
        raise Error("the options leave no mutant")
    print()
    for kind in sorted(total):
        print(f"{kind:20}{caught[kind]:6} of {total[kind]:5}{caught[kind] / total[kind]:8.1%}")
    share = caught.total() / total.total()
    verdict = "OK" if share >= REQUIRED_SHARE else f"FAIL, below {REQUIRED_SHARE:.0%}"
    print(f"Mutants: {verdict}, {caught.total()}/{total.total()} caught ({share:.1%})")
    return share >= REQUIRED_SHARE
