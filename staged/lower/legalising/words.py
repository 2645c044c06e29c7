"""Keeps 8- and 16-bit elements in 32-bit words.

A device without narrow storage needs this. Any other is given it wherever vectors are read, since
two words are one load at any alignment, and lavapipe unpacks them much faster than it converts.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from staged.ir.dtypes import FLOAT16, FLOAT32, INT32, UINT32, UINT64, DType
from staged.ir.sizes import ceil_div, room
from staged.lower import loops
from staged.lower.legalising.replay import Parts, Replay
from staged.lower.loops import Address, Atomic, Loops, Memory, Opcode, register_dtype
from staged.lower.values import Value

_LANES = 4


def in_words(function: Loops, storable: Collection[int], gathers: bool = False) -> Loops:
    """Packs narrow buffers into words where the device needs it, or where it is faster.

    `storable` has the sizes below 4 bytes that the device can keep in a buffer. One that `gathers`
    pays for each word of each lane, so it reads four 16-bit elements as one word of 64 bits.
    """
    used, retyped = loops.accesses(function.body), {}
    for memory in function.buffers:
        size = memory.dtype.itemsize
        if size < 4 and (size not in storable or _is_better_in_words(used.get(memory, []))):
            retyped[memory] = replace(memory, dtype=UINT32, size=_quads(memory) * size)
            loads = [x for x in used.get(memory, []) if isinstance(x, loops.Load)]
            if (
                gathers
                and size == 2
                and not memory.written
                and all(x.result.lanes > 1 for x in loads)
            ):
                retyped[memory] = replace(memory, dtype=UINT64, size=_quads(memory))
    for memory in function.scratch:
        if memory.dtype.itemsize < 4:
            retyped[memory] = replace(memory, dtype=register_dtype(memory.dtype))
    return _Words(function, retyped).run() if retyped else function


def _quads(memory: Memory) -> int:
    """The groups of four elements in `memory`. The last may reach into the padding after it."""
    return ceil_div(memory.size, _LANES)


def _is_whole(address: Address) -> bool:
    return address.aligned and address.active == _LANES


def _is_better_in_words(accesses: Sequence[loops.Load | loops.Store]) -> bool:
    stores = [access for access in accesses if isinstance(access, loops.Store)]
    has_vectors = any(access.address.active > 1 for access in accesses)
    return has_vectors and all(_is_whole(store.address) for store in stores)


class _Words(Replay):
    """The rewrite in which narrow elements are shifted out of words, and into them."""

    def _is_packed(self, memory: Memory) -> bool:
        return memory in self.retyped and memory not in self._function.scratch

    def _first(self, address: Address) -> Value:
        offset = self.value(address.offset)
        return offset + address.displacement if address.displacement else offset

    def _word(self, memory: Memory, element: Value) -> tuple[Address, Value]:
        """The word that holds an element, and the element's lowest bit in it."""
        byte = element * memory.dtype.itemsize
        word = Address(self.retyped[memory], byte >> 2, 0, 1, True)
        return word, ((byte & 3) << 3).bitcast(UINT32)

    def _quad(self, memory: Memory, start: Value, displacement: int = 0) -> Address:
        """The words of the four elements from `start + displacement`, both multiples of 4."""
        count = _LANES * memory.dtype.itemsize // self.retyped[memory].dtype.itemsize
        shift = 3 - count
        return Address(self.retyped[memory], start >> shift, displacement >> shift, count, True)

    def _load_words(self, address: Address) -> list[Value]:
        words = self.builder.load_here(address, address.memory.dtype, address.active)
        if words.dtype == UINT64:
            return [words.convert(UINT32), (words >> 32).convert(UINT32)]
        return [words.lane(at) for at in range(address.active)]

    def load(self, load: loops.Load) -> Parts:
        address, memory = load.address, load.address.memory
        if not self._is_packed(memory):
            return super().load(load)
        if load.result.lanes == 1:
            place, bit = self._word(memory, self._first(address))
            return (_unpacked(self._load_words(place)[0] >> bit, memory.dtype)[0],)
        if address.aligned:
            place = self._quad(memory, self.value(address.offset), address.displacement)
            words = self._load_words(place)
        else:
            words = self._straddling(memory, self._first(address))
        elements = [element for word in words for element in _unpacked(word, memory.dtype)]
        # What lies past the active lanes is another row's, or padding.
        elements[address.active :] = [elements[0].like(0)] * (_LANES - address.active)
        return (self.builder.vector(elements, _LANES),)

    def _straddling(self, memory: Memory, first: Value) -> list[Value]:
        """Four elements from anywhere: the two quads that they may lie in, shifted together."""
        start, last = first & -_LANES, self.builder.value_of(room(_quads(memory) - 1) * _LANES)
        starts = start, (start < last).select(start + _LANES, last)
        words = [word for at in starts for word in self._load_words(self._quad(memory, at))]
        if memory.dtype.itemsize == 2:
            skips_a_word = (first & 2).ne(0)
            words = [skips_a_word.select(words[at + 1], words[at]) for at in range(3)]
        _, bit = self._word(memory, first)
        # In two shifts, as one of 32 bits is undefined.
        return [words[at] >> bit | words[at + 1] << 1 << 31 - bit for at in range(len(words) - 1)]

    def store(self, store: loops.Store) -> None:
        address, memory, builder = store.address, store.address.memory, self.builder
        if not self._is_packed(memory):
            super().store(store)
            return
        elements = [self.value(store.value).lane(at) for at in range(address.active)]
        per_word = 4 // memory.dtype.itemsize
        if _is_whole(address):
            words = [
                _packed(elements[at : at + per_word], memory.dtype)
                for at in range(0, _LANES, per_word)
            ]
            place = self._quad(memory, self.value(address.offset), address.displacement)
            builder.add(loops.Store(place, builder.vector(words, len(words))))
            return
        # Other invocations may be writing the rest of the word.
        for at, element in enumerate(elements):
            place, bit = self._word(memory, self._first(address) + at)
            builder.add(loops.Store(place, ~(bit.like(_mask(memory.dtype)) << bit), Atomic.AND))
            builder.add(loops.Store(place, _packed([element], memory.dtype) << bit, Atomic.OR))


def _mask(dtype: DType) -> int:
    return (1 << 8 * dtype.itemsize) - 1


def _unpacked(word: Value, dtype: DType) -> list[Value]:
    if dtype == FLOAT16:
        pair = word.builder.emit(Opcode.UNPACK_HALVES, FLOAT32, 2, word)
        return [pair.lane(0), pair.lane(1)]
    bits = 8 * dtype.itemsize
    word = word.bitcast(INT32) if dtype.kind == "i" else word
    return [word << 32 - bits - at >> 32 - bits for at in range(0, 32, bits)]


def _packed(elements: Sequence[Value], dtype: DType) -> Value:
    """One word of narrow elements. Where there are too few to fill it, the rest is 0."""
    builder = elements[0].builder
    if dtype == FLOAT16:
        pair = builder.vector([*elements, elements[0].like(0)][:2], 2)
        return builder.emit(Opcode.PACK_HALVES, UINT32, 1, pair)
    word = elements[0].bitcast(UINT32) & _mask(dtype)
    for at, element in enumerate(elements[1:], 1):
        word |= (element.bitcast(UINT32) & _mask(dtype)) << 8 * dtype.itemsize * at
    return word
