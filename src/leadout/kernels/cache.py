"""A sequence's cache, and the huge pages that hold it and the weights, sparing a pass most TLB misses."""

import mmap
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from leadout.kernels._native import BLOCK_POSITIONS, CacheTable, Decoder

_SLAB_BYTES = 1 << 28


class Slabs:
    """Hands out pieces that start on a cache line. A slab lives as long as any of its pieces."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def allocate(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._rest):
            # Pages that are never touched cost no memory.
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            if sys.platform == "linux":
                with suppress(OSError):  # Advice only, which a kernel without huge pages declines.
                    slab.madvise(mmap.MADV_HUGEPAGE)
            self._rest = np.frombuffer(slab, np.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return taken


class BlockPool:
    """Arrays of one size, each used again, with its old content, once nothing refers to it."""

    def __init__(self, values: int) -> None:
        self._bytes = 2 * values
        self._slabs = Slabs()
        self._free: list[NDArray[np.uint8]] = []
        self._lent = 0

    def take(self) -> NDArray[np.uint16]:
        piece = self._free.pop() if self._free else self._slabs.allocate(self._bytes)
        block = piece.view(np.uint16)
        self._lent += 1
        weakref.finalize(block, self._take_back, piece).atexit = False
        return block

    def _take_back(self, piece: NDArray[np.uint8]) -> None:
        self._lent -= 1
        self._free.append(piece)
        # What a burst of requests needed goes back to the system.
        if not self._lent and len(self._free) * self._bytes > _SLAB_BYTES:
            self._slabs, self._free = Slabs(), []


_FULL, _SLIDING = 0, 1
_JOURNAL_ROWS = 64
"""Room for any draft. Rows that are never written take no memory."""

State = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Block:
    """Some positions' keys and values, for the layers without a window and for those with one."""

    parts: tuple[NDArray[np.uint16] | None, ...]


class CacheMemory:
    """What one decoder's caches take, and the pools that they take it from."""

    def __init__(self, decoder: Decoder) -> None:
        self.layout = layout = decoder.layout
        self.block_bytes = 2 * sum(layout.block_values)
        self.state_bytes = 4 * layout.state_floats
        self._pools = [BlockPool(values) if values else None for values in layout.block_values]

    def take_block(self) -> Block:
        return Block(tuple(pool.take() if pool else None for pool in self._pools))

    def bytes_for(self, positions: int, pass_rows: int) -> int:
        """The most that a cache of this length holds between passes of up to `pass_rows`."""
        layout = self.layout
        sliding = min(positions, layout.window + pass_rows + 2 * BLOCK_POSITIONS)
        values = positions * layout.block_values[_FULL] + sliding * layout.block_values[_SLIDING]
        journal = 4 * layout.journal_floats * min(positions, max(pass_rows, _JOURNAL_ROWS))
        return 2 * values // BLOCK_POSITIONS + self.state_bytes + journal


class KVCache:
    """Rows past `length` are provisional. Blocks are plain arrays, so that caches can share full ones."""

    block_positions = BLOCK_POSITIONS

    def __init__(
        self, decoder: Decoder, memory: CacheMemory, span: int | None = None, *, short: bool = False
    ) -> None:
        """Sliding layers free the blocks that no later row can see.

        A caller that moves `length` itself gives a `span` instead. So many of the newest slots stay intact.
        A `short` one takes RoPE's frequencies for short texts.
        """
        self.length = 0
        self._decoder = decoder
        self._memory = memory
        self._table = CacheTable(decoder, short)
        self._blocks: list[Block] = []
        self._ring = None if span is None else span // BLOCK_POSITIONS + 2
        self._released = self._journal_rows = 0
        self._state = np.zeros(memory.layout.state_floats, np.float32)
        if memory.layout.journal_floats:
            self._table.set_state(self._state)
            self._fit_journal(1)

    def block(self, index: int) -> Block:
        """It is whole until a pass starts with it outside the window."""
        return self._blocks[index]

    def adopt(self, blocks: Sequence[Block]) -> None:
        """Continue the full blocks with those of another cache, in place of any partial one."""
        del self._blocks[self.length // BLOCK_POSITIONS :]
        self._table.truncate(len(self._blocks))
        for block in blocks:
            self._append(block)
        self.length = len(self._blocks) * BLOCK_POSITIONS

    def state(self, length: int) -> State:
        """A copy of the recurrent state after so many tokens, which must reach into the latest commit."""
        self._decoder.settle(self._table, self._table.unsettled - (self.length - length))
        return self._state.copy()

    def restore(self, state: State) -> None:
        """Take the recurrent state that goes with the blocks just adopted."""
        self._state[:] = state
        self._table.set_state(self._state)

    def segment(self, parents: Sequence[int]) -> tuple[CacheTable, int, Sequence[int]]:
        """Make room for a tree of rows, and describe it as the decoder wants."""
        if self._memory.layout.window and not self._ring:
            self._release((self.length - self._memory.layout.window + 1) // BLOCK_POSITIONS)
        while len(self._blocks) * BLOCK_POSITIONS < self.length + len(parents):
            if self._ring and len(self._blocks) >= self._ring:
                self._append(self._blocks[-self._ring])
            else:
                self._append(self._memory.take_block())
        if self._journal_rows:
            self._fit_journal(len(parents))
        return self._table, self.length, parents

    def commit(self, rows: Sequence[int]) -> None:
        """Keep one branch of the latest segment, moving it to consecutive slots."""
        self._decoder.commit(self._table, self.length, rows)
        self.length += len(rows)

    def _append(self, block: Block) -> None:
        self._blocks.append(block)
        for kind, part in enumerate(block.parts):
            if part is not None:
                self._table.append(kind, part)

    def _release(self, end: int) -> None:
        for index in range(self._released, end):
            self._blocks[index] = Block((self._blocks[index].parts[_FULL], None))
            self._released = index + 1
        self._table.release(self._released)

    def _fit_journal(self, rows: int) -> None:
        """It grows for a prompt, and shrinks again for the reply."""
        rows = max(rows, _JOURNAL_ROWS)
        if rows > self._journal_rows or rows == _JOURNAL_ROWS < self._journal_rows:
            if self._table.unsettled:
                self._decoder.settle(self._table, self._table.unsettled)
            self._table.set_journal(np.empty(rows * self._memory.layout.journal_floats, np.float32))
            self._journal_rows = rows
