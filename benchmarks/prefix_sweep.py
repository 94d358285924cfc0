"""Times `mla` on random batches with shared prefixes, with and without naming those."""

from collections.abc import Callable
from functools import partial
from random import Random
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import Tensor

import funcmla as fm
from benchmarks import command
from benchmarks.inputs import normal
from benchmarks.peers import SCALE
from benchmarks.prefixes import PAGE_SIZE, lay_out
from benchmarks.results import is_wrong, relative_error
from funcmla.doctor.timing import race

KINDS = ("host_batch", "device_batch")
MOST_WORK = 2**29  # query rows × keys, which takes about two milliseconds


class Drawn(NamedTuple):
    heads: int
    new: int
    own: list[int]
    prefixes: list[fm.Prefix]
    float8: bool
    with_weights: bool

    def __str__(self) -> str:
        groups = " + ".join(f"{len(requests)} on {n:,}" for requests, n in self.prefixes)
        sizes = f"{self.heads} heads, {len(self.own)} × {self.new} new, own to {max(self.own):,}"
        return f"{sizes}, {groups}{', float8' * self.float8}{', weights' * self.with_weights}"


def draw(random: Random) -> Drawn:
    """Two in three batches are one group. The rest have up to four, in order or shuffled."""

    def between(low: float, high: float) -> int:
        return round(low * (high / low) ** random.random())

    heads, count = random.choice([8, 16, 16, 16, 32, 32, 64, 128]), between(2, 384)
    new, longest = random.choice([1, 1, 1, 1, 1, 2, 4, between(8, 200)]), between(32, 4096)
    own = [new + random.randint(longest // random.choice([1, 2]), longest) for _ in range(count)]
    labels = [0] * count
    if random.random() < 1 / 3:
        labels = random.choices(range(random.choice([-1, 0]), random.randint(2, 4)), k=count)
        labels = random.choice([labels, sorted(labels)])
    prefixes = [
        fm.Prefix([i for i in range(count) if labels[i] == label], between(2, 1536) * PAGE_SIZE)
        for label in sorted(set(labels) - {-1})
    ]
    keys = sum(own) + sum(len(requests) * length for requests, length in prefixes)
    if not prefixes or keys * max(heads * new, 64) > MOST_WORK:
        return draw(random)
    return Drawn(heads, new, own, prefixes, random.random() < 0.2, new > 4 or random.random() < 0.5)


def calls_of(drawn: Drawn, backend: str, table_keys: int = 0) -> dict[str, Callable[[], fm.State]]:
    layout, heads = lay_out(drawn.new, drawn.own, drawn.prefixes), drawn.heads
    spare = max(table_keys // PAGE_SIZE - layout.table.shape[1], 0)
    layout = layout._replace(table=torch.nn.functional.pad(layout.table, (0, spare)))
    pages = layout.pages.to(torch.float8_e4m3fn) if drawn.float8 else layout.pages
    cache, weights = fm.Cache(pages, latent_dim=512, rope_dim=64), None
    q = normal(sum(layout.query_lens), heads, 192 if drawn.with_weights else 576)
    if drawn.with_weights:
        weights = fm.Weights.from_kv_b(normal(heads * 256, 512) / 512**0.5, heads, 128)
    mla = partial(fm.mla(SCALE, backend=backend), q, cache, weights=weights)
    return {
        f"{kind}{', named' * named}": partial(mla, make(named))
        for kind, make in zip(KINDS, (layout.on_host, layout.on_device), strict=True)
        for named in (False, True)
    }


def main() -> None:
    parser = command.new_parser("benchmarks.prefix_sweep", __doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200, choices=range(1, 10**4), metavar="N")
    parser.add_argument("--backend", default="auto", choices=["auto", "triton", "hopper"])
    parser.add_argument("--table-keys", type=int, default=0, help="widen each table to this many")
    options = parser.parse_args()
    machine, random = command.start(), Random(options.seed)
    command.print_header("Problem", *(x for kind in KINDS for x in (f"{kind} µs", "Named ÷ not")))
    report, wrong = {}, []
    ratios: dict[str, dict[str, float]] = {kind: {} for kind in KINDS}
    for number in range(options.count):
        drawn = draw(random)
        name, calls = f"{number}: {drawn}", calls_of(drawn, options.backend, options.table_keys)
        outs: list[Tensor] = [call().out for call in calls.values()]
        wrong += [name] * is_wrong(relative_error(out, outs[0].double()) for out in outs)
        times = report[name] = race(dict(calls))
        cells = []
        for kind in KINDS:
            ratio = ratios[kind][name] = times[f"{kind}, named"] / times[kind]
            cells += [f"{times[kind]:,.1f}", f"{ratio:.2f}"]
        command.print_row(name, *cells)
    print()
    for kind, found in ratios.items():
        worst, mean = max(found, key=found.__getitem__), geometric_mean(found.values())
        print(f"{kind}, named ÷ not: geometric mean {mean:.2f}, worst {found[worst]:.2f} ({worst})")
    added = max(times["device_batch, named"] - times["device_batch"] for times in report.values())
    print(f"Naming added at most {added:.0f} µs to a device_batch")
    command.save(options.json, {"machine": machine, "problems": report})
    command.exit_if_wrong(wrong)


if __name__ == "__main__":
    main()
