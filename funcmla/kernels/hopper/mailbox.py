"""Passing a few integers from the warp that plans to the groups that work."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from funcmla.kernels.hopper.barriers import barriers, signal, wait_for
from funcmla.kernels.hopper.layouts import VECTOR

FIELDS = gl.constexpr(16)


class Notes(NamedTuple):
    ring: Any
    written: Any


@gluon.jit
def allocate_notes(DEPTH: gl.constexpr):
    """Returns a ring of `DEPTH` notes in shared memory.

    Nothing frees a note, so the planner must never get `DEPTH` ahead of its slowest reader.
    """
    return Notes(gl.allocate_shared_memory(gl.int32, [DEPTH, FIELDS], VECTOR), barriers(DEPTH))


@gluon.jit
def write_note(notes, n, fields):
    index = gl.arange(0, FIELDS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    note = index * 0
    for i in gl.static_range(len(fields)):
        note = gl.where(index == i, fields[i], note)
    notes.ring.index(n % notes.ring.shape[0]).store(note)
    signal(notes.written, n)


@gluon.jit
def read_note(notes, n, COUNT: gl.constexpr):
    """Waits for the n-th note. Each thread holds all of it, so picking a field costs nothing."""
    wait_for(notes.written, n)
    note = notes.ring.index(n % notes.ring.shape[0]).load(
        gl.BlockedLayout([FIELDS], [32], [gl.num_warps()], [0])
    )
    fields = ()
    for i in gl.static_range(COUNT):
        fields += (gl.sum(gl.where(gl.arange(0, FIELDS, note.type.layout) == i, note, 0), 0),)
    return fields
