"""Reading a pickle as data.

`pickle.Unpickler` calls what a file names, and sizes its tables by the file's claims, even with
`find_class` overridden. This machine only ever builds plain containers. A named object is `Inert`
unless the caller has a builder of its own for that name.
"""

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Builders = Mapping[str, Callable[..., Any]]

# A tensor takes about 30. The limit bounds the time and the memory that a file can ask for.
_MOST_OPERATIONS = 5_000_000

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True, eq=False)
class Inert:
    """Stands for a class, a function or an object that the file names. Nothing is imported."""

    name: str


@dataclass(eq=False)
class Stateful:
    """What a builder returns to be given the state that the file has for the object."""

    state: Any = None


@dataclass(frozen=True, eq=False)
class TensorKey:
    """A tensor in a dict's key, which is hashed by its identity as in PyTorch."""

    tensor: np.ndarray


def unpickle(stream: Any, builders: Builders, load_persistent: Callable[[Any], Any]) -> Any:
    """The next pickle of `stream`, whose `read(n)` must not allocate more than it holds.

    Raises:
        ValueError, TypeError, LookupError: The pickle is malformed.
    """
    machine = _Machine(builders, load_persistent)
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if count == _MOST_OPERATIONS:
            raise ValueError(f"its pickle has over {_MOST_OPERATIONS:,} operations")
        machine.run(opcode, argument)
    return machine.stack.pop()


class _Machine:
    def __init__(self, builders: Builders, load_persistent: Callable[[Any], Any]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._builders, self._load_persistent = builders, load_persistent

    def run(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        stack = self.stack
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "POP":
                stack.pop()
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Stateful):  # any other is of no use without its class
                    stack[-1].state = state
            case "POP_MARK" | "ADDITEMS":
                self._marked()
            case "APPEND" | "APPENDS":
                items = self._take(1) if opcode.name == "APPEND" else self._marked()
                if not isinstance(stack[-1], Inert):
                    list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2) if opcode.name == "SETITEM" else self._marked()
                if not isinstance(stack[-1], Inert):
                    dict.update(stack[-1], _pairs(items))
            case _:
                stack.append(self._value(opcode, argument))

    def _value(self, opcode: pickletools.OpcodeInfo, argument: Any) -> Any:
        match name := opcode.name:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "DUP":
                return self.stack[-1]
            case "EMPTY_LIST" | "LIST":
                return self._marked() if name == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                return _pairs(self._marked()) if name == "DICT" else {}
            case "TUPLE":
                return tuple(self._marked())
            case "EMPTY_SET":
                return Inert("set")
            case "FROZENSET" | "OBJ" | "INST":
                self._marked()
                return Inert("object")
            case "GLOBAL":
                return _named(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return _named(*self._take(2))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self._take(3 if name == "NEWOBJ_EX" else 2)
                return build(self._builders, function, arguments)
            case "BINPERSID":
                return self._load_persistent(self.stack.pop())
        if name in _TUPLE_SIZES:
            return tuple(self._take(_TUPLE_SIZES[name]))
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if opcode.arg is None or pickletools.anyobject in opcode.stack_after:
            raise ValueError(f"its pickle uses {name}, which torch.save does not write")
        return argument  # a number, a string or bytes

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        return self._take(len(self.stack) - self._marks.pop())


def build(builders: Builders, function: Any, arguments: Any) -> Any:
    """What stands for `function(*arguments)`."""
    if not isinstance(function, Inert) or not isinstance(arguments, tuple):
        raise ValueError("its pickle calls something that is not a function")
    return builders[function.name](*arguments) if function.name in builders else function


def _named(module: str, attribute: str) -> Inert:
    # Cut, because a file can refer to one long string any number of times.
    return Inert(".".join((module[:100], attribute[:100])))


def _pairs(items: list[Any]) -> dict[Any, Any]:
    """Entries under other keys are dropped: hashing a nested tuple can take for ever."""
    kept: dict[Any, Any] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        match key:
            case str() | bytes() | int() | float() | None | tuple((int(), int())):
                kept[key] = value
            case tuple((np.ndarray() as tensor, int(number))):  # as in SOAP's state
                kept[TensorKey(tensor), number] = value
    return kept
