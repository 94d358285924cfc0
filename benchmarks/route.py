"""Times `mla`'s own choice of form against absorbing and against expanding."""

from itertools import product

import funcmla as fm
from benchmarks import command
from benchmarks.peers import SCALE
from benchmarks.results import is_wrong
from benchmarks.steps import new_step, race_forms

HEADS, CONTEXTS, REQUESTS = (16, 128), (0, 2048, 32768), (1, 8)
NEW = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 384, 512, 768, 1024)


def main() -> None:
    parser = command.new_parser("benchmarks.route", __doc__)
    parser.add_argument("--heads", type=int, nargs="+", default=HEADS)
    parser.add_argument("--new", type=int, nargs="+", default=NEW, help="new tokens a request")
    options = parser.parse_args()
    if min(*options.heads, *options.new) < 1:
        parser.error("--heads and --new must be 1 or more")
    machine, attend = command.start(), fm.attention(SCALE)
    forms = {
        "absorbed": fm.jit(fm.absorb(attend)),
        "expanded": fm.jit(fm.chunked(attend, 16384)),
        "default": fm.mla(SCALE),
    }
    command.print_header("Problem", *(f"{form.title()} µs" for form in forms), "Default ÷ faster")
    report, ratios, wrong = {}, {}, []
    for heads, count, context, new in product(options.heads, REQUESTS, CONTEXTS, options.new):
        name = f"{heads} heads, {count} × {new:,} new on {context:,}"
        step = new_step(heads, [new] * count, [context + new] * count, whole=True)
        # Calls that take milliseconds vary little, and would be most of the run.
        rounds = 3 if heads * count * context >= 2**21 else 9
        times, errors = race_forms(step, forms, rounds)
        ratios[name] = times["default"] / min(times["absorbed"], times["expanded"])
        sizes = {"heads": heads, "requests": count, "context": context, "new": new}
        report[name] = sizes | {"times": times, "errors": errors}
        wrong += [name] * is_wrong(errors.values())
        command.print_row(name, *(f"{us:,.1f}" for us in times.values()), f"{ratios[name]:.2f}")
    worst, over = max(ratios, key=ratios.__getitem__), sum(r > 1.1 for r in ratios.values())
    print(f"\nDefault ÷ faster: worst {ratios[worst]:.2f} ({worst})")
    print(f"Above 1.10: {over} of {len(ratios)}")
    command.save(options.json, {"machine": machine, "problems": report})
    command.exit_if_wrong(wrong)


if __name__ == "__main__":
    main()
