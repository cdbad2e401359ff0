"""Repeat a launch on other tensors, without building or inspecting its arguments again."""

from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from typing import Any, TypeVar

from torch import Tensor
from triton.compiler import CompiledKernel

T = TypeVar("T")
Launch = tuple[Any, tuple[int, int], tuple[Any, ...]]  # the compiled kernel, its grid and its arguments

_MOST_FORMS = 1024
FORMS: dict[Hashable, "Form"] = {}


class _Pointer:
    """Stands in a launch's arguments for whichever tensor is next. It keeps none alive."""

    __slots__ = ("address",)
    address: int

    def data_ptr(self) -> int:
        return self.address


class _Replay:
    def __init__(self, launch: Launch, tensors: Sequence[Tensor | None]) -> None:
        compiled, grid, arguments = launch
        places, pointers = {id(each): place for place, each in enumerate(tensors)}, dict[int, _Pointer]()

        def emptied(part: Any) -> Any:
            if isinstance(part, Tensor):
                return pointers.setdefault(places[id(part)], _Pointer())
            return tuple(map(emptied, part)) if isinstance(part, tuple) else part

        self.arguments, self.pointers = emptied(arguments), list(pointers.items())
        self.start, self.lock = compiled[(*grid, 1)], Lock()

    def __call__(self, tensors: Sequence[Any]) -> None:
        with self.lock:
            for place, pointer in self.pointers:
                pointer.address = tensors[place].data_ptr()
            self.start(*self.arguments)


class Form:
    """What holds for all calls that differ only in their addresses and their numbers of rows."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    @staticmethod
    def of(matrices: Sequence[Tensor | None], others: Sequence[Tensor | None], options: Hashable) -> "Form":
        """Tensors that are allocated afresh need not be among these, if their layout follows from them."""
        ids = [id(each) for each in (*matrices, *others)]
        key: list[Hashable] = [options, *map(ids.index, ids)]  # the same tensor may be given twice
        for each in matrices:
            if each is not None:
                rows, heads, size = each.shape
                key += rows > 1, heads, size, each.dtype, each.stride(), each.data_ptr() % 16
            key.append(None)
        key += [None if t is None else (t.shape, t.dtype, t.stride(), t.data_ptr() % 16) for t in others]
        form = FORMS.get(found := tuple(key))
        if form is None:
            if len(FORMS) >= _MOST_FORMS:
                FORMS.clear()
            form = FORMS[found] = Form()
        return form

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def launch(self, key: Hashable, tensors: Sequence[Tensor | None], first: Callable[[], Launch]) -> None:
        """``first`` launches a kernel in the usual way, on no tensors but these."""
        if (replay := self._known.get(key)) is not None:
            replay(tensors)
        elif isinstance((launch := first())[0], CompiledKernel):  # the interpreter compiles nothing
            self._known[key] = _Replay(launch, tensors)
