"""Time per 100,000 cached tokens, which stays level if time grows linearly with the context."""

import funcmla as fm
from benchmarks import command
from benchmarks.peers import SCALE
from benchmarks.results import is_wrong
from benchmarks.steps import new_step, race_forms

CONTEXTS = (100_000, 250_000, 500_000, 1_000_000)
# name: (heads, new tokens)
CALLS = {
    "Decode, 16 heads": (16, 1),
    "Decode, 128 heads": (128, 1),
    "Chunked prefill, 16 heads, 2,048 new": (16, 2048),
}


def main() -> None:
    options = command.new_parser("benchmarks.scaling", __doc__).parse_args()
    machine, forms = command.start(), {"mla": fm.mla(SCALE)}
    command.print_header("µs per 100,000 cached tokens", *(f"{n:,}" for n in CONTEXTS))
    report, wrong = {}, []
    for name, (heads, new) in CALLS.items():
        times, errors = {}, {}
        for context in CONTEXTS:
            step = new_step(heads, [new], [context + new], whole=new > 1)
            took, erred = race_forms(step, forms, rounds=7)
            times[context], errors[context] = took["mla"], erred["mla"]
        report[name] = {"times": times, "errors": errors}
        wrong += [name] * is_wrong(errors.values())
        command.print_row(name, *(f"{us * 100_000 / n:,.1f}" for n, us in times.items()))
    command.save(options.json, {"machine": machine, "problems": report})
    command.exit_if_wrong(wrong)


if __name__ == "__main__":
    main()
