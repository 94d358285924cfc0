"""Small cases of every kernel, for a sanitizer. See docs/laws.md for the command."""

from dataclasses import replace

import torch

import funcmla as fm
from funcmla.testing import Case, assert_equal_states
from tests.layer.test_layer import TABLE, assert_close, make_params, normal, on_device
from tests.layer.test_sparse_layer import SPARSE, caches

FLOAT8 = torch.float8_e4m3fn


def a_layers_step(device):
    """The layer's kernel, for attention and for an indexer, with padding."""
    params = make_params(device, config=SPARSE)
    hidden, pair = normal(5, 24, like=params.o), caches(params, packed=True)
    out, _ = fm.mla_layer(params, hidden, pair, on_device([0, 2, 4], [2, 2], 5, device))
    batch = fm.host_batch([2, 2], [2, 2], TABLE)
    expected, _ = fm.mla_layer(params, hidden[:4].clone().requires_grad_(), pair, batch)
    assert_close(out[:4], expected.detach())


if __name__ == "__main__":
    a_layers_step("cuda")
    hopper = torch.cuda.get_device_capability() == (9, 0)
    for backend in ["triton", *["hopper"] * hopper]:
        for lengths in [((1, 3, 0, 200), (17, 700, 5, 330)), ((1,), (5000,))]:
            case = Case(*lengths, heads=5, page_size=64)
            values = case.values(torch.bfloat16)
            exact = case.expected(values)
            q, cache, batch, weights = case.inputs(values=values)
            cache, weights = (
                replace(cache, pages=cache.pages.cuda()),
                fm.Weights(weights.uk.cuda(), weights.uv.cuda()),
            )
            rows = torch.cat(
                [s[len(s) - n :] for s, n in zip(values.sequences, lengths[0], strict=True)]
            )
            fm.append(cache, batch, rows.cuda(), donate=True, backend=backend)
            attend = fm.attention(case.scale)
            routed = fm.route(fm.absorb(attend), fm.chunked(attend, 256), rule=lambda n, _: n < 9)
            state = fm.jit(routed, backend=backend)(q.cuda(), cache, batch, weights)
            assert_equal_states([x.cpu() for x in fm.merge(state, backend=backend)], exact)
        for stored, page_size, heads in [
            (torch.bfloat16, 1, 40),
            (FLOAT8, 64, 40),
            (FLOAT8, 16, 4),
        ]:
            case = Case((1, 3), (17, 700), heads=heads, page_size=page_size, absorbed=True)
            values = case.values(torch.bfloat16)
            values = values._replace(sequences=[s.to(stored).bfloat16() for s in values.sequences])
            q, cache, batch, _ = case.inputs(values=values)
            cache = replace(cache, pages=cache.pages.to(stored).cuda())
            state = fm.mla(case.scale, backend=backend)(q.cuda(), cache, batch)
            assert_equal_states([x.cpu() for x in state], case.expected(values))
        for length in (130, 0):
            shared = (fm.Prefix((0, 1), length),)
            case = Case((1, 2), (140, 700), page_size=64, absorbed=True, prefixes=shared)
            values = case.values(torch.bfloat16, "cuda")
            once = fm.jit(fm.shared_prefix(fm.attention(case.scale)), backend=backend)
            state = once(*case.inputs(values=values, on_device=True))
            assert_equal_states(state, case.expected(values))
        # So few queries have their keys split: by the host, and then by a schedule.
        for lengths in [((9,), (3000,)), ((9, 130), (3000, 200))]:
            case = Case(*lengths, heads=2, page_size=64)
            values = case.values(torch.bfloat16, "cuda")
            state = fm.jit(fm.attention(case.scale), backend=backend)(*case.inputs(values=values))
            assert_equal_states(state, case.expected(values))
        # The tables end where the sequences do, so a tile's spare lanes would read past them.
        case = Case((3, 200), (701, 330), heads=5, page_size=64)
        values = case.values(torch.bfloat16, "cuda")
        bias, sizes = torch.randn(5, 701, device="cuda"), torch.tensor([300, 50], device="cuda")
        mods = {
            "mask_mod": lambda r, h, q, k, n=sizes, x=bias: (
                (q - k < n[r]) & (x[0, k] < x[1, q] + 1)
            ),
            "score_mod": lambda s, r, h, q, k, bias=bias: s + bias[h, k] - bias[h, q],
        }
        attend = fm.attention(case.scale, **mods)
        routed = fm.route(fm.absorb(attend), attend, rule=lambda n, _: n < 9)
        state = fm.jit(routed, backend=backend)(*case.inputs(values=values))
        assert_equal_states(state, case.expected(values, **mods))
        print(f"{backend}: right")
