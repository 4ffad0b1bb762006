"""Reading a pickle of plain data, without `pickle`.

Its unpickler can be made to allocate, or to hash nested tuples, without end. This one calls only
what it is given, and hashes only strings, so its time and memory follow the pickle's length.
"""

import pickletools
from collections.abc import Callable
from typing import Any

_GIVEN = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_COUNTS |= {"STACK_GLOBAL": 2, "REDUCE": 2, "BUILD": 1, "BINPERSID": 1}
_MARKED = {"TUPLE", "APPENDS", "SETITEMS"}


def load(data: bytes, find: Callable[[str], Any], persistent: Callable[[Any], Any]) -> Any:
    """`find` stands in for each "module.name". Damage is a ValueError, TypeError or LookupError."""
    stack: list[Any] = []
    outer: list[list[Any]] = []  # what lies under each mark
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name in _MARKED:
            taken, stack = stack, outer.pop()
        else:
            taken = [stack.pop() for _ in range(_COUNTS.get(opcode.name, 0))][::-1]
        match opcode.name, taken:
            case name, _ if name in _GIVEN or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case "PROTO" | "FRAME" | "STOP" | "BUILD", _:  # an object's attributes are dropped
                pass
            case "MARK", _:
                outer.append(stack)
                stack = []
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE", _:
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET", _:
                stack.append(memo[argument])
            case "EMPTY_DICT" | "EMPTY_LIST" as name, _:
                stack.append({} if name == "EMPTY_DICT" else [])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
                stack.append(tuple(taken))
            case "APPEND" | "APPENDS", _:
                list.extend(stack[-1], taken)
            case "SETITEM" | "SETITEMS", _:
                if not all(isinstance(key, str) for key in taken[::2]):
                    raise TypeError("a dictionary has keys that are not strings")
                dict.update(stack[-1], zip(taken[::2], taken[1::2], strict=True))
            case "GLOBAL", _:
                stack.append(find(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL", [str(module), str(name)]:
                stack.append(find(f"{module[:200]}.{name[:200]}"))
            case "REDUCE", [function, tuple(arguments)] if len(arguments) < 16:
                stack.append(function(*arguments))
            case "BINPERSID", [reference]:
                stack.append(persistent(reference))
            case name, _:
                raise ValueError(f"its pickle has no place for this {name}")
    return stack.pop()
