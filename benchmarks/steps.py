"""The arguments of one call and its float64 answer, for timing funcmla against itself."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

import funcmla as fm
from benchmarks.inputs import ints, normal, paged, sequence
from benchmarks.peers import SCALE
from benchmarks.results import relative_error
from funcmla.doctor.timing import race
from funcmla.testing import oracle

Attend = Callable[[Tensor, fm.Cache, fm.Batch, fm.Weights | None], fm.State]


class Step(NamedTuple):
    q: Tensor
    cache: fm.Cache
    batch: fm.Batch
    weights: fm.Weights | None
    error: Callable[..., float]  # of a state, and the mods that made it

    def run(self, attend: Attend) -> fm.State:
        return attend(self.q, self.cache, self.batch, self.weights)


def new_step(heads: int, query_lens: Sequence[int], lengths: Sequence[int], whole: bool) -> Step:
    """With `whole`, weights and a host batch. Otherwise, absorbed queries and a device batch."""
    (pages, table), starts = paged(lengths, 64), [*accumulate(query_lens, initial=0)]
    q, some = normal(starts[-1], heads, 192 if whole else 576), slice(None, None, max(heads - 1, 1))
    if whole:
        batch = fm.host_batch(query_lens, lengths, table)
        weights = fm.Weights.from_kv_b(normal(heads * 256, 512) / 512**0.5, heads, 128)
        matrices = {"uk": weights.uk[some], "uv": weights.uv[some]}
    else:
        sizes = {"tokens": len(q), "max_query_len": max(query_lens)}
        batch = fm.device_batch(ints(starts), ints(lengths), table, **sizes)
        weights, matrices = None, {}

    # The outer two heads of the last tokens of the outer two requests, and of the longest prompt.
    checked = sorted({0, len(lengths) - 1, query_lens.index(max(query_lens))})
    counts = [min(query_lens[i], 4) for i in checked]
    tokens = [
        starts[i + 1] - n for i, k in zip(checked, counts, strict=True) for n in range(k, 0, -1)
    ]
    sequences = [sequence(pages, table[i], lengths[i]) for i in checked]
    requests, all_heads = ints(checked).long(), ints(range(heads)).long()

    def renumbered(mod: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *x: mod(*x[:-4], requests[x[-4]], all_heads[some][x[-3]], *x[-2:])

    def error(state: fm.State, **mods: Callable[..., Tensor]) -> float:
        options = matrices | {name: renumbered(mod) for name, mod in mods.items()}
        exact, _ = oracle(
            q[tokens, some], sequences, counts, scale=SCALE, latent_dim=512, **options
        )
        return relative_error(state.out[tokens, some], exact)

    return Step(q, fm.Cache(pages, latent_dim=512, rope_dim=64), batch, weights, error)


def race_forms(
    step: Step, forms: Mapping[str, Attend], rounds: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Microseconds and errors. The states that are checked are those that the replays wrote."""
    states = {}

    def run(name: str) -> None:
        states[name] = step.run(forms[name])

    times = race({name: partial(run, name) for name in forms}, rounds)
    return times, {name: step.error(state) for name, state in states.items()}
