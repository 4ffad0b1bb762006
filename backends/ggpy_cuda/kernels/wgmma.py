"""Hopper's wgmma instruction, spelled out for one shape."""

from ggpy_cuda.kernels.source import render


def wgmma_instruction(
    n: int, type: str, a_in_registers: bool = True, transposed: bool = False
) -> str:
    count = n // 2
    a = [f"%{count + 2 + at}" for at in range(4)]
    return render(
        "wgmma.cu",
        n=n,
        type=type,
        bfloat=type == "bf16",
        transposed=transposed,
        transposes=int(transposed) if a_in_registers else f"0, {transposed:d}",
        d=", ".join(f"%{at}" for at in range(count)),
        d_operands=", ".join(f'"+f"(d[{at}])' for at in range(count)),
        adds=f"%{count}",
        b=f"%{count + 1}",
        a=f"{{{', '.join(a)}}}" if a_in_registers else a[0],
        a_parameter="const word (&a)[4]" if a_in_registers else "int64 a",
        a_operands=", ".join(f'"r"(a[{at}])' for at in range(4)) if a_in_registers else '"l"(a)',
    )
