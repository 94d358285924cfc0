"""Races funcmla against the peers on seeded problems that are not in the table."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from benchmarks import command
from benchmarks.inputs import DEEPSEEK, Widths
from benchmarks.loading import Peers
from benchmarks.problems import Problem, decode, prefill
from benchmarks.results import COLUMNS, cells, measure, print_summary, ratios, wrong
from funcmla.doctor.timing import ceilings

T = TypeVar("T")
Make = Callable[[Peers], Problem]

# Heads of whole models and of their tensor-parallel shares. A repeated value is drawn more often.
DEEPSEEK_HEADS = (4, 6, 8, 8, 12, 16, 16, 16, 24, 32, 32, 48, 64, 64, 96, 128, 128)
OTHER_MODELS = {
    Widths(512, 64, 192, 256): (5, 10, 20),  # glm4_moe_lite
    Widths(256, 64, 64, 128): (4, 8, 16, 32),  # Mistral Small 4
    Widths(256, 32, 64, 64): (5, 10, 20, 40),  # MiniCPM3
}
NEW_TOKENS = (1,) * 7 + (2, 2, 3, 4, 4, 5, 6, 7, 8)
PAGE_SIZES = (64,) * 8 + (1, 1, 16, 16, 17, 32, 128, 256)
LONGEST = 131072
MOST_CACHED, MOST_PREFILLED = 2**19, 2**14  # typical tokens in a batch, at most
MOST_BYTES, MOST_FLOPS = 3e9, 4e12  # of expanded keys, so that a call is quick to time


def _fractions(rng: random.Random, draws: int) -> list[float]:
    """One from each equal stretch of [0, 1), so that every seed has small and large ones."""
    return rng.sample([(i + rng.random()) / draws for i in range(draws)], draws)


def _spread(rng: random.Random, draws: int, values: Sequence[T]) -> list[T]:
    return [values[int(x * len(values))] for x in _fractions(rng, draws)]


def _counts(rng: random.Random, draws: int, low: int, high: int) -> list[int]:
    """Spread over a log scale."""
    return [int(low * (high / low) ** x) for x in _fractions(rng, draws)]


def _shapes(rng: random.Random, draws: int) -> list[tuple[int, Widths]]:
    """Heads and widths: about a tenth from each other model, and the rest with DeepSeek's."""
    each = max(1, draws // 10)
    others = [(n, w) for w, heads in OTHER_MODELS.items() for n in _spread(rng, each, heads)]
    usual = [(n, DEEPSEEK) for n in _spread(rng, draws - len(others), DEEPSEEK_HEADS)]
    return sorted(usual) + others


def _lengths(rng: random.Random, count: int, low: int, high: int) -> list[int]:
    """Log-normal about a typical length between `low` and `high`: a few are far longer."""
    typical = low * (high / low) ** rng.random()
    return [min(max(int(typical * rng.lognormvariate(0, 0.7)), 16), LONGEST) for _ in range(count)]


def _spell(lengths: list[int]) -> str:
    if len(lengths) == 1:
        return f"1 × {lengths[0]:,}"
    return f"{len(lengths)} from {min(lengths):,} to {max(lengths):,}"


def _spell_expanded(heads: int, widths: Widths) -> str:
    return f"{heads} heads, {widths.nope + widths.rope}/{widths.value}"


def _expanded_bytes(heads: int, widths: Widths) -> int:
    """Of one key and its value. It is also the FLOPs for one query on them."""
    return 2 * heads * (widths.nope + widths.rope + widths.value)


def decodes(rng: random.Random, draws: int = 32) -> Iterator[tuple[str, Make]]:
    shapes, counts = _shapes(rng, draws), _counts(rng, draws, 1, 200)
    news, pages = _spread(rng, draws, NEW_TOKENS), _spread(rng, draws, PAGE_SIZES)
    layouts = _spread(rng, draws, (False, True))
    # Most float8 draws suit FlashMLA, the one peer here whose products are float8 too.
    suited = [i for i in range(draws) if pages[i] == 64 and shapes[i][1].latent == 512]
    unsuited = [i for i in range(draws) if i not in suited]
    in_float8 = rng.sample(suited, 3 * draws // 16) + rng.sample(unsuited, draws // 16)
    for i, (heads, widths) in enumerate(shapes):
        count, float8 = counts[i] | 1, i in in_float8
        lengths = _lengths(rng, count, 1024, min(32768, MOST_CACHED // count))
        description = (
            f"{heads} heads, {widths.latent}+{widths.rope}, {news[i]} new, {_spell(lengths)}, "
            f"pages of {pages[i]}{', float8' * float8}{', transposed' * layouts[i]}"
        )
        sizes = {"heads": heads, "new": news[i], "lengths": lengths, "page_size": pages[i]}
        options = {"float8": float8, "rounded": float8, "transposed": layouts[i]}
        yield description, partial(decode, **sizes, **options, widths=widths)


def prefills(rng: random.Random, draws: int = 8) -> Iterator[tuple[str, Make]]:
    for (heads, widths), count in zip(_shapes(rng, draws), _counts(rng, draws, 2, 25), strict=True):
        lengths = _lengths(rng, count, 384, MOST_PREFILLED // count)
        flops = _expanded_bytes(heads, widths) * sum(n * n / 2 for n in lengths)
        lengths = [int(n / max(1, flops / MOST_FLOPS) ** 0.5) for n in lengths]
        make = partial(prefill, heads=heads, query_lens=lengths, widths=widths)
        yield f"{_spell_expanded(heads, widths)}, {_spell(lengths)}", make


def contexts(rng: random.Random, draws: int = 12) -> Iterator[tuple[str, Make]]:
    # Both ranges overshoot, so that their upper limits are drawn.
    news, longest = _counts(rng, draws, 16, 6000), _counts(rng, draws, 4096, 2 * LONGEST)
    counts = _spread(rng, draws, (1, 1, 1, 1, 3, 5))
    for i, (heads, widths) in enumerate(_shapes(rng, draws)):
        queries = _shares(rng, counts[i], min(news[i], 4096))
        keys = _shares(rng, counts[i], min(longest[i], LONGEST))
        row = _expanded_bytes(heads, widths)
        pairs = sum(n * length for n, length in zip(queries, keys, strict=True))
        excess = max(1, row * sum(keys) / MOST_BYTES, row * pairs / MOST_FLOPS)
        keys = [int(length / excess) for length in keys]
        make = partial(prefill, heads=heads, query_lens=queries, key_lens=keys, widths=widths)
        yield f"{_spell_expanded(heads, widths)}, {_spell(queries)} on {_spell(keys)}", make


def _shares(rng: random.Random, count: int, most: int) -> list[int]:
    """`most`, among others down to a tenth of it."""
    others = [max(16, int(most * 0.1 ** rng.random())) for _ in range(count - 1)]
    return rng.sample([most, *others], count)


KINDS = {"decode": decodes, "prefill": prefills, "context": contexts}


def drawn(seed: int) -> Iterator[tuple[str, str, Make]]:
    """Each problem's name, its description, and the function that builds it from the peers."""
    for kind, draw in KINDS.items():
        for number, (description, make) in enumerate(draw(random.Random(f"{kind} {seed}")), 1):
            yield f"{kind} {seed}.{number}", description, partial(_without_vllm_triton, make)


def _without_vllm_triton(make: Make, peers: Peers) -> Problem:
    problem = make(peers)
    if {"FlashMLA", "FA3"} & problem.peers.keys():
        # It never beats those, and compiles again for most shapes.
        problem.peers.pop("vLLM Triton", None)
    return problem


def main() -> None:
    parser = command.new_parser("benchmarks.sweep", __doc__, peers=True)
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="one or more")
    options = parser.parse_args()
    machine, backends = command.start(), ["auto"]
    peers, rates = command.announced_peers(options.peers), ceilings()
    command.print_header("Draw", "Problem", *COLUMNS)
    results, report = {}, {}
    for seed in options.seed:
        for name, description, make in drawn(seed):
            results[name] = measure(make(peers), backends, rates)
            report[name] = {"problem": description, **results[name]._asdict()}
            command.print_row(name, description, *cells(results[name], backends))
    found = ratios(results, backends)
    print()
    for kind in KINDS:
        print_summary(kind.title(), {n: r for n, r in found.items() if n.startswith(kind)})
    print_summary(f"Best peer ÷ funcmla, on {len(found)} of {len(results)} problems", found)
    command.save(options.json, {"machine": machine, "seeds": options.seed, "problems": report})
    command.exit_if_wrong(wrong(results, backends))


if __name__ == "__main__":
    main()
