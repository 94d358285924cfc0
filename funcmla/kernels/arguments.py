"""The records that kernels take. A field is a tensor on the host and a pointer in a kernel."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class View(NamedTuple):
    """A tensor with its strides. Kernels are compiled for its alignment, to widen their loads."""

    base: Tensor
    strides: tuple[int, ...]


def view(tensor: Tensor) -> View:
    # Half the time of `View(...)`, which goes through a Python function.
    return tuple.__new__(View, (tensor, tensor.stride()))


def dense(tensor: Tensor) -> View:
    """Returns a `View` without strides, for a contiguous tensor whose layout the kernel knows."""
    return tuple.__new__(View, (tensor, ()))


class Captured(NamedTuple):
    """A tensor that a mod indexes. Kernels are compiled for its dtype and its number of axes."""

    base: Tensor
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


class ModInputs(NamedTuple):
    """The caller's numbers for request 0 and head 0, and the tensors that each mod captures."""

    first_request: int
    first_head: int
    mask: tuple[Captured, ...]
    score: tuple[Captured, ...]


class Selected(NamedTuple):
    """Each token's list of `k` global positions."""

    positions: Tensor
    stride: int
    k: int


class Requests(NamedTuple):
    """Which queries see which keys. The tensors are int32, with an entry per request.

    Tokens past the last request form one more, without keys, so that padding gets written too.
    """

    query_start: Tensor
    seq_lens: Tensor | None  # None: as long as the request's packed keys
    key_from: Tensor | None
    key_to: Tensor | None
    origin: Tensor | None
    narrowed: int  # 0: `key_from` and `origin` are all zero, whatever they point at
    size: int
    tokens: int
    heads: int
    causal: int
    shard: tuple[int, int, int] | None  # rank, world and interleave; None compiles them away
    mods: ModInputs | None = None
    # For each request in decode, and each slot in prefill: the keys from and to which the mask may
    # show anything, and those from and to which it hides nothing.
    spans: Tensor | None = None
    stencil: tuple[Tensor, int] | None = None  # int32 [tokens, width], and that width
    selected: Selected | None = None
    peaks: Tensor | None = None  # under a selection, receives each row's greatest score
    # If this one number is 0, there are no keys, and decode writes nothing but the LSEs.
    any_keys: Tensor | None = None


class Table(NamedTuple):
    """The block table. Page numbers are clamped to `pages`, and key counts to `capacity`."""

    entries: Tensor
    stride: int
    first_row: int
    pages: int
    capacity: int


class Scale(NamedTuple):
    """What multiplies a float8 cache's stored values: `pointer`'s element, if there is one."""

    number: float
    pointer: Tensor | None


@dataclass(frozen=True)
class Packing:
    """Where a page of block-scaled rows holds each part: row r's is at byte `at + r * step`."""

    block: int
    power_of_two: bool
    latent_step: int
    scales_at: int
    scales_step: int
    rope_at: int
    rope_step: int


class Paged(NamedTuple):
    """A cache, as the host hands it to a kernel's wrapper. Float8 pages may be viewed as bytes."""

    pages: Tensor
    latent: int
    rope: int
    format: int
    scale: Scale
    packing: Packing | None = None

    def rows(self, writing: bool = False) -> View:
        """Returns the pages, with the strides of the rows' latents. Float8 is written as bytes."""
        pages = self.pages
        if writing and self.format and pages.dtype != torch.uint8:
            pages = pages.view(torch.uint8)
        if self.packing is None:
            return view(pages)
        return View(pages, (pages.stride(0), self.packing.latent_step, 1))


MERGED_WORDS = 32  # of a row of a node, which `combine_nodes` takes at once


@dataclass(frozen=True)
class NodeShape:
    """How a kernel of invariant decode stores its nodes. Widths are in words, but for `latent`."""

    rows: int
    keys: int  # of a tile
    latent: int
    strip: int  # the columns that share their scalars
    narrow: bool = False  # a word is two float16s, and not a float32
    shuffled: bool = False  # each run of 16 words is transposed, as 4 × 4

    @property
    def words(self) -> int:
        return self.latent // 2 if self.narrow else self.latent

    @property
    def stride(self) -> int:
        return -(-self.words // 16) * 16

    @property
    def strips(self) -> int:
        return -(-self.words // self.strip)

    @property
    def scalars(self) -> int:
        """Returns a slot's: four a row, for each strip of decode, and then of `combine_nodes`."""
        return 4 * self.rows * (self.strips + -(-self.words // MERGED_WORDS))


class Tree(NamedTuple):
    """Invariant decode's slots for nodes: every program's stack, and then each lane's units."""

    segment: int  # the log2 of its tiles
    depth: int  # of a stack
    words: View
    scalars: Tensor  # float32 [slots, strips, rows, 4]


class Split(NamedTuple):
    """How decode divides its work, and where programs leave results that span several of them.

    Even shares of the keys are each walked by `lanes` programs at once, on different query rows,
    so that all but one of them find the keys in L2.
    """

    lanes: int
    line_limit: int  # bounds all the work, in tiles; only its type is read, as 32 bits are faster
    rows: int  # to a block, and so to a slot
    space: View  # float32: every slot's record, then their LSEs, their sums' scales, and their sums
    # Under a selection the host knows the work: the tiles of a share, of the line and of an item,
    # and a token's heads.
    even: tuple[int, int, int, int] | None = None
    tree: Tree | None = None  # with one, `space` holds only records
