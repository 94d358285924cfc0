"""Gradients through `select` and `with_sinks`, against the oracle's and finite differences."""

import math
from dataclasses import replace

import pytest
import torch

import funcmla as fm
from funcmla.testing import Case, Widths
from properties.settings import F64, Setting
from properties.sparse_cases import Sparse
from tests.sparse.inputs import index_step, sparse_step

CASE = Case((1, 5), (30, 21), 3, Widths(8, 4, 5, 6), page_size=4)


def loss(state):
    out, lse = state
    return out.sin().sum() + lse.nan_to_num(neginf=0).cos().sum()


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize(
    "transform",
    [fm.jit, fm.absorb, lambda f: fm.chunked(f, 8), lambda f: fm.route(fm.absorb(f), f)],
    ids=["jit", "absorb", "chunked", "route"],
)
def test_gradients_through_a_selection_equal_the_oracles(transform, repeats):
    sparse = Sparse(Setting("torch", "cpu", F64), CASE, k=9, repeats=repeats)
    q, sequences, weights = sparse.values
    uk, uv = weights.uk.clone(), weights.uv.clone()
    leaves = [x.requires_grad_() for x in (q, uk, uv, *sequences)]
    sparse = sparse.having(values=sparse.values._replace(weights=fm.Weights(uk, uv)))
    found = transform(fm.attention(CASE.scale))(*sparse.inputs())
    mine, exact = (torch.autograd.grad(loss(x), leaves) for x in (found, sparse.expected()))
    torch.testing.assert_close(mine, exact, rtol=1e-10, atol=1e-10)
    assert all(gradient.any() for gradient in mine[:3])


def test_queries_have_a_gradient_over_packed_rows():
    sparse = sparse_step("torch", "cpu", (1, 3), (90, 40), packed=True)
    q = sparse.values.q.requires_grad_()
    found = fm.mla(sparse.case.scale)(*sparse.inputs())
    mine, exact = (torch.autograd.grad(loss(x), q) for x in (found, sparse.expected()))
    torch.testing.assert_close(mine, exact)


def test_vmap_maps_over_lists():
    sparse = sparse_step("torch", "cpu", (1, 3), (90, 40))
    (q, cache, batch, weights), mla = sparse.inputs(), fm.mla(sparse.case.scale)
    lists = torch.stack([sparse.lists, sparse.lists.where(sparse.lists % 2 == 0, -1)])

    def attend(positions):
        return mla(q, cache, fm.select(batch, positions), weights).out

    torch.testing.assert_close(torch.vmap(attend)(lists), torch.stack([*map(attend, lists)]))


def test_sinks_have_the_gradients_of_finite_differences():
    generator = torch.Generator().manual_seed(0)
    leaves = [
        torch.randn(shape, dtype=F64, generator=generator, requires_grad=True)
        for shape in ((2, 3, 4), (2, 3), (3,))
    ]

    def sunk(out, lse, logits):
        return tuple(fm.with_sinks(fm.State(out, lse), logits))

    assert torch.autograd.gradcheck(sunk, leaves, check_forward_ad=True)


def test_empty_rows_and_infinite_sinks_leave_gradients_finite():
    out = torch.tensor([1.0, math.nan])[:, None, None].repeat(1, 3, 2).requires_grad_()
    lse = torch.tensor([0.0, -math.inf])[:, None].repeat(1, 3).requires_grad_()
    logits = torch.tensor([-math.inf, 0, math.inf], requires_grad=True)
    fm.with_sinks(fm.State(out, lse), logits).out.sum().backward()
    assert out.grad[..., 0].tolist() == [[1, 0.5, 0], [0, 0, 0]]
    assert lse.grad.tolist() == [[0, 0.5, 0], [0, 0, 0]] and logits.grad.tolist() == [0, -0.5, 0]


def test_the_indexer_takes_tensors_that_require_a_gradient_and_gives_none(backend, device):
    indexed = replace(index_step(backend, device, (2,), (40,)), storage=None, float8_queries=False)
    q, cache, batch, gates = indexed.inputs()
    expected = indexed.index()(q, cache, batch, gates)
    for leaf in q, cache.pages, gates:
        leaf.requires_grad_()
    found = indexed.index()(q, cache, batch, gates)
    assert torch.equal(found.positions, expected.positions) and not found.scores.requires_grad
