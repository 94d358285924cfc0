"""Checking that a token's bits do not depend on how its request is served."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

import torch

from funcmla.core import checks
from funcmla.core.block_scaled import BlockScaled
from funcmla.core.expression import AttentionFunction
from funcmla.core.shard import Shard
from funcmla.testing.cases import Case, Widths
from funcmla.testing.conformance import check_make
from funcmla.testing.lives import FINITE_BYTE, NAN_BYTE, InvarianceTrial, Life
from funcmla.testing.ranks import simulate_ranks
from funcmla.testing.search import checked_cases, report, shrunk, smallest_failure

LAW = "a token has the same bits however its request is served"
_PROMPTS = 3  # the most among the neighbours, so that a large batch stays quick


class _Bounds(NamedTuple):
    query_len: int
    context: int
    requests: int


def check_invariance(
    make: Callable[..., AttentionFunction],
    *,
    device: Any = "cpu",
    dtype: torch.dtype = torch.float32,
    widths: Sequence[Widths] | None = None,
    page_sizes: Sequence[int] | None = None,
    heads: Sequence[int] | None = None,
    absorbed: bool | None = None,
    storage: torch.dtype | BlockScaled | None = None,
    k: int | None = None,
    distributed: bool = False,
    max_world: int = 3,
    max_query_len: int = 70,
    max_context: int = 1500,
    max_requests: int = 4,
    max_examples: int = 40,
    seed: int = 0,
) -> None:
    """Tests that the causal function `make(scale)` gives a token the same bits in any batch.

    Each case serves one request twice, with other neighbours, order, padding, pages, kind of batch,
    cuts into steps and prefix hits. On failure it raises `AssertionError` with the token, both
    lives, and the shrunk case as code. Whether the bits are right is for `check` to say.

    `storage` is a float8 dtype or a `BlockScaled`, for a quantised cache. With `k`, each token
    selects so many keys. With `distributed=True`, the function is `make(scale, group)` on each of
    2 to `max_world` simulated ranks. A batch has at most `max_requests`. The rest are as for
    `check`.
    """
    cases = checked_cases(
        dtype,
        widths=widths,
        page_sizes=page_sizes,
        heads=heads,
        absorbed=absorbed,
        max_query_len=max_query_len,
        max_context=max_context,
    )
    bounds = _Bounds(max_query_len, max_context, checks.integer("max_requests", max_requests, 1))
    _check_storage(storage, widths)
    k = None if k is None else checks.integer("k", k, 1)
    worlds = range(1, 2)
    if checks.instance("distributed", distributed, bool):
        worlds = range(2, checks.integer("max_world", max_world, 2) + 1)
        simulate_ranks(2, lambda group: check_make("make", make, group))
    else:
        check_make("make", make)

    def trial_of(case: Case) -> InvarianceTrial:
        # Hypothesis copies one part of a draw to another, and would often make the lives alike.
        random = Random(f"{seed} {case}")
        shard = Shard(0, random.choice(worlds), random.choice([1, 3, 16, 64]) if distributed else 1)
        token = _size(random, max_context + 1) - 1
        lives = _life(random, token, bounds), _life(random, token, bounds)
        return _with_lives(InvarianceTrial(case, lives, storage, k, shard), *lives)

    def run(trial: InvarianceTrial) -> None:
        trial.run(make, device=device, dtype=dtype)

    if failed := smallest_failure(cases.map(trial_of), run, max_examples, seed, shrink=False):
        trial, error = shrunk(*failed, run, _simpler)
        code = (
            "from funcmla import BlockScaled\n" * isinstance(storage, BlockScaled)
            + "from funcmla.testing import Case, InvarianceTrial, Life, Widths\n"
            + f"{trial!r}.run(make, device={str(device)!r}, dtype={dtype})"
        )
        raise AssertionError(report(LAW, [], error, "`make`", code)) from error


def _check_storage(storage: object, widths: Sequence[Widths] | None) -> None:
    if isinstance(storage, BlockScaled):
        if widths is None:
            raise ValueError(f"{storage} does not fit all widths; give widths that it fits")
        for latent, rope, *_ in widths:
            storage.width(latent, rope)
    elif storage is not None and storage not in checks.FLOAT8_DTYPES:
        names = ", ".join(map(str, checks.FLOAT8_DTYPES))
        raise TypeError(f"storage must be {names}, a BlockScaled or None, got {storage!r}")


def _size(random: Random, largest: int) -> int:
    """Returns a size from 1 on: log-uniform, or else large, and often at the end of a tile."""
    size = random.randint(1, largest)
    size = random.choice([size, size, largest, *[int((largest + 1) ** random.random())] * 7])
    if (unit := random.choice([1, 1, 64, 64, 512, 1024])) <= 2 * size:
        size = -(-size // unit) * unit + random.choice([0, 1, -1]) * (unit > 1)
    return min(size, largest)


def _life(random: Random, token: int, bounds: _Bounds) -> Life:
    """Returns a life that computes the token at this position, alone or in a step of several."""
    cuts, size = {token, token + 1}, _size(random, bounds.query_len)
    start = max(token - random.choice([0, size - 1, *random.choices(range(size), k=2)]), 0)
    prompt = {start, start + size}
    cuts = random.choice([cuts, prompt, prompt, prompt | {start + random.randint(0, size)}])
    count = _size(random, bounds.requests) - 1
    shared = random.choice([0, 0, min(cuts), random.randint(0, min(cuts))]) if count else 0
    return Life(
        tuple(sorted(cuts)),
        _neighbours(random, count, shared, bounds),
        place=random.randint(0, count),
        shared=shared,
        padding=random.choice([None, None, None, 0, 1, random.randint(0, bounds.query_len)]),
        spare_columns=random.choice([0, 1, 7, 300]),
        junk=random.choice([NAN_BYTE, FINITE_BYTE]),
        seed=random.randrange(2**16),
    )


def _neighbours(
    random: Random, count: int, shared: int, bounds: _Bounds
) -> tuple[tuple[int, int], ...]:
    """Returns decodes, idle requests and a few prompts, some of which have `shared` keys."""
    found, sharing, prompts = [], random.choice([0.5, 1]), random.randint(0, _PROMPTS)
    usual = min(random.choice([1, 1, 1, 2]), bounds.query_len)
    for i in range(count):
        new = round(bounds.query_len ** random.random()) if i < prompts else usual
        new *= random.random() > 0.1
        context = int((bounds.context + 2) ** random.random()) - 1
        context += shared * (random.random() < sharing)
        found.append((new, new + min(context, bounds.context)))
    random.shuffle(found)
    return tuple(found)


def _with_lives(trial: InvarianceTrial, *lives: Life) -> InvarianceTrial:
    start, stop = min(life.cuts[0] for life in lives), max(life.cuts[-1] for life in lives)
    case = replace(trial.case, query_lens=(stop - start,), seq_lens=(stop,), shared_prefix=0)
    return replace(trial, case=case, lives=(lives[0], lives[1]))


def _simpler(trial: InvarianceTrial) -> Iterator[InvarianceTrial]:
    """Yields the trial with a plainer life, or with both lives at earlier positions."""
    for life, other in (trial.lives, trial.lives[::-1]):
        for plainer in _plainer(life, other.cuts[0], other.cuts[-1]):
            if plainer != life:
                yield _with_lives(trial, plainer, other)
    spare = min(life.cuts[0] - life.shared for life in trial.lives)
    for shift in (spare >> n for n in range(min(spare.bit_length(), 4))):
        moved = (x._replace(cuts=tuple(cut - shift for cut in x.cuts)) for x in trial.lives)
        yield _with_lives(trial, *moved)


def _plainer(life: Life, start: int, stop: int) -> Iterator[Life]:
    """Yields lives with one thing less, which still compute a token from `start` to `stop`."""
    others, half = life.neighbours, len(life.neighbours) // 2
    for kept in ((), others[:half], others[half:]):
        yield life._replace(neighbours=kept, place=min(life.place, len(kept)))
    for name in ("place", "shared", "padding", "spare_columns", "junk"):
        yield life._replace(**{name: Life._field_defaults[name]})
    first, last = max(start, life.cuts[0]), min(stop, life.cuts[-1])
    middle = (first + last) // 2
    for cuts in ((first, first + 1), (last - 1, last), (middle, middle + 1), (first, last)):
        if cuts[1] - cuts[0] < life.cuts[-1] - life.cuts[0]:
            yield life._replace(cuts=cuts)
