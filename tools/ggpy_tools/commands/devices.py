"""`ggpy devices`: what is usable here, and why not."""

from typing import Annotated

from typer import Option

import ggpy as gg


def devices(
    backend: Annotated[str | None, Option("-b", "--backend", help="Show only this one.")] = None,
    no_fuse: Annotated[bool, Option("--no-fuse", hidden=True)] = False,  # every command takes it
) -> None:
    """List the backends, and say what keeps any of them from running."""
    known = gg.devices()
    shown = [
        device for device in known if backend in (None, device.name, device.name.split(":")[0])
    ]
    if not shown:
        names = ", ".join(device.name for device in known)
        raise gg.BackendError(f"unknown backend {backend!r}; there are {names}")
    width = max(len(device.name) for device in shown)
    for device in shown:
        status = "usable" if device.problem is None else "unusable"
        detail = " ".join((device.problem or device.description).split())
        print(f"{device.name:{width}}  {status:8}  {detail}")
