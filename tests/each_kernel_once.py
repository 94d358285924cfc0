"""Small cases of every kernel, for a sanitizer. See docs/laws.md for the command."""

from dataclasses import replace

import torch

import funcmla as fm
from funcmla.testing import Case, assert_equal_states

if __name__ == "__main__":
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
            state = fm.mla(case.scale, max_keys=256, backend=backend)(
                q.cuda(), cache, batch, weights
            )
            assert_equal_states([x.cpu() for x in fm.merge(state, backend=backend)], exact)
        print(f"{backend}: right")
