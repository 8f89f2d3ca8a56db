"""Finds where this process's PyTorch keeps an operator's inputs, for the recorder to read them.

No offset is assumed. Each is searched for in tensors and calls whose values are known, and one that is not
found is an error. Memory is read through /proc, where a wrong address is an error and no crash.
"""

from __future__ import annotations

import ctypes
import os
import platform
import struct
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

WORD = 8
# Both are larger than the objects that they are searched in.
TENSOR_BYTES = 256
RECORD_BYTES = 512
LIST_BYTES = 64
VALUE_BYTES = 16
INLINE_RANK = 5
SCOPES = 10
SCALAR_TYPES = {"int64": 4, "float32": 6, "bfloat16": 15}

Start = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)


class Callback(ctypes.Structure):
    """`at::RecordFunctionCallback`."""

    _fields_ = (
        ("start", Start),
        ("end", ctypes.c_void_p),
        ("sampling_probability", ctypes.c_double),
        ("scopes", ctypes.c_bool * SCOPES),
        ("needs_inputs", ctypes.c_bool),
        ("needs_outputs", ctypes.c_bool),
        ("needs_ids", ctypes.c_bool),
    )


class Layout(ctypes.Structure):
    """`Layout` of inputs.rs."""

    _fields_ = (
        # Functions of libtorch.
        ("add_global_callback", ctypes.c_void_p),
        ("name", ctypes.c_void_p),
        ("is_async", ctypes.c_void_p),
        # Of the inputs' address and count in a `RecordFunction`, and of the items' range in a `ListImpl`.
        ("inputs_offset", ctypes.c_size_t),
        ("list_items_offset", ctypes.c_size_t),
        # In a `TensorImpl`. The sizes and strides follow the rank.
        ("rank_offset", ctypes.c_size_t),
        ("dtype_offset", ctypes.c_size_t),
        ("keys_offset", ctypes.c_size_t),
        # Bits of its dispatch keys.
        ("dense_key", ctypes.c_uint64),
        ("cpu_key", ctypes.c_uint64),
        ("stand_in_keys", ctypes.c_uint64),
        # Tags of an `IValue`.
        ("tensor_tag", ctypes.c_uint32),
        ("list_tag", ctypes.c_uint32),
        ("int_tag", ctypes.c_uint32),
        ("float_tag", ctypes.c_uint32),
        ("bool_tag", ctypes.c_uint32),
    )


class Memory:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def read(self, address: int, form: str) -> tuple[Any, ...]:
        """Empty if there is nothing to read."""
        try:
            return struct.unpack(form, os.pread(self.descriptor, struct.calcsize(form), address))
        except (OSError, OverflowError, struct.error):
            return ()

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return self.read(address, f"{count}Q")

    def values(self, address: int, count: int) -> list[tuple[int, ...]]:
        """The payload and tag of each `IValue`."""
        return [self.read(address + index * VALUE_BYTES, "QI") for index in range(count)]


def only(what: str, candidates: Iterable[T]) -> T:
    found = list(candidates)
    if len(found) != 1:
        raise LookupError(f"this version keeps {what} in an unknown way")
    return found[0]


def find_layout(torch: Any) -> Layout:
    if platform.machine() != "x86_64":
        raise LookupError("that needs an x86-64 processor")
    library = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cpu.so"))

    def address_of(symbol: str) -> int | None:
        return ctypes.cast(library[symbol], ctypes.c_void_p).value

    def key(name: str) -> int:
        return int(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr())

    layout = Layout(
        add_global_callback=address_of("_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE"),
        name=address_of("_ZNK2at14RecordFunction4nameEv"),
        is_async=address_of("_ZNK2at14RecordFunction7isAsyncEv"),
        dense_key=key("CPU") & key("CUDA"),
        cpu_key=key("CPU") & ~key("CUDA"),
        stand_in_keys=key("Python") | key("Functionalize") | key("Meta") & ~key("CPU"),
    )
    with open("/proc/self/mem", "rb", buffering=0) as file:
        memory = Memory(file.fileno())
        find_tensor_fields(torch, memory, layout)
        find_inputs(torch, library, memory, layout)
    return layout


def find_tensor_fields(torch: Any, memory: Memory, layout: Layout) -> None:
    tensors = {
        number: torch.empty_strided((3, 5, 7), (2, 60, 6), dtype=getattr(torch, name), device="cpu")
        for name, number in SCALAR_TYPES.items()
    }
    large = torch.empty((2, 3, 4, 5, 6, 7), device="cpu")

    def has_rank(offset: int) -> bool:
        small = memory.words(tensors[SCALAR_TYPES["float32"]]._cdata + offset, 1 + 2 * INLINE_RANK)
        if small[:4] != (3, 3, 5, 7) or small[1 + INLINE_RANK :][:3] != (2, 60, 6):
            return False
        rank, outside = memory.words(large._cdata + offset, 2)
        return rank == large.dim() and memory.words(outside, 2 * rank) == (*large.shape, *large.stride())

    def has_dtype(offset: int) -> bool:
        return all(memory.read(tensor._cdata + offset, "H") == (number,) for number, tensor in tensors.items())

    def has_keys(offset: int) -> bool:
        keys = torch._C._dispatch_keys(large).raw_repr()
        return memory.words(large._cdata + offset, 1) == (keys,)

    # A later offset may be that of the next tensor on the heap.
    def first(what: str, fits: Callable[[int], bool], step: int) -> int:
        return only(what, [offset for offset in range(0, TENSOR_BYTES, step) if fits(offset)][:1])

    layout.rank_offset = first("a tensor's sizes", has_rank, WORD)
    layout.dtype_offset = first("a tensor's dtype", has_dtype, 2)
    layout.keys_offset = first("a tensor's dispatch keys", has_keys, WORD)


def find_inputs(torch: Any, library: ctypes.CDLL, memory: Memory, layout: Layout) -> None:
    first, second = (torch.empty(2, 2, device="cpu") for _ in range(2))

    def inputs_at(record: int, offset: int, count: int) -> list[tuple[int, ...]]:
        found = memory.words(record + offset, 2)
        return memory.values(found[0], count) if found[1:] == (count,) else [()] * count

    def in_dropout(record: int) -> None:
        (quarter,) = struct.unpack("Q", struct.pack("d", 0.25))

        def fits(offset: int) -> bool:
            tensor, share, _ = inputs_at(record, offset, 3)
            return tensor[:1] == (first._cdata,) and share[:1] == (quarter,)

        layout.inputs_offset = only("an operator's inputs", filter(fits, range(0, RECORD_BYTES, WORD)))
        tensor, share, is_training = inputs_at(record, layout.inputs_offset, 3)
        layout.tensor_tag, layout.float_tag, layout.bool_tag = tensor[1], share[1], is_training[1]

    def in_cat(record: int) -> None:
        (items, layout.list_tag), (_, layout.int_tag) = inputs_at(record, layout.inputs_offset, 2)
        expected = [(tensor._cdata, layout.tensor_tag) for tensor in (first, second)]

        def fits(offset: int) -> bool:
            start, end = memory.words(items + offset, 2)
            return end - start == 2 * VALUE_BYTES and memory.values(start, 2) == expected

        layout.list_items_offset = only("a list", [offset for offset in range(0, LIST_BYTES, WORD) if fits(offset)][:1])

    at_first_record(library, lambda: torch.dropout(first, 0.25, False), in_dropout)
    at_first_record(library, lambda: torch.cat([first, second], 1), in_cat)


def at_first_record(library: ctypes.CDLL, call: Callable[[], object], look: Callable[[int], None]) -> None:
    """Makes the call, and gives `look` the address of its `RecordFunction` while that starts."""
    outcomes: list[Exception | None] = []

    def start(context: Any, record: int) -> int:
        if not outcomes:
            outcomes.append(None)
            try:
                look(record)
            except Exception as error:  # noqa: BLE001 (it must not unwind into PyTorch)
                outcomes[0] = error
        context[0] = None
        return ctypes.addressof(context.contents)

    add = library["_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE"]
    add.argtypes = [Callback]
    add.restype = ctypes.c_uint64
    remove = library["_ZN2at14removeCallbackEm"]
    remove.argtypes = [ctypes.c_uint64]

    callback = Callback(start=Start(start), sampling_probability=1.0, needs_inputs=True)
    callback.scopes[0] = True
    handle = add(callback)
    try:
        call()
    finally:
        remove(handle)
    if error := only("its callbacks", outcomes):
        raise error
