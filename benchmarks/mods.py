"""What the shipped mods cost beside plain attention, and what a sliding window saves."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

import funcmla as fm
from benchmarks import command
from benchmarks.inputs import ints
from benchmarks.peers import SCALE
from benchmarks.results import is_wrong
from benchmarks.steps import Step, new_step
from funcmla.doctor.timing import race

Mods = Mapping[str, Callable[..., Tensor]]
WINDOW, CONTEXT = 4096, 131072
# name: (heads, requests, new tokens, length, nodes of the tree). P2 has its gather and GEMM too.
ROWS = {
    "D1": (16, 128, 1, 4096, 1),
    "D6": (16, 128, 4, 4096, 4),
    "D7": (128, 128, 1, 4096, 1),
    "P2": (16, 1, 8192, 8192, 64),
}
# (heads, requests, new tokens)
WINDOWED = [(16, 1, 1), (16, 32, 1), (16, 128, 1), (128, 32, 1), (16, 1, 2048)]


def binary_tree(requests: int, nodes: int, length: int) -> Mods:
    """The last `nodes` tokens of each request. Counted from 1, node i's parent is i // 2."""
    node = torch.arange(1, nodes + 1, device="cuda")
    ancestors = torch.zeros(nodes, nodes, dtype=torch.bool, device="cuda")
    for generation in range(nodes.bit_length()):
        ancestors |= node[:, None] >> generation == node
    start = ints([length - nodes] * requests)
    return {"mask_mod": fm.tree_mask(ancestors.repeat(requests, 1, 1), start)}


def measure(backend: str, calls: Mapping[str, tuple[Step, Mods]]) -> dict[str, dict[str, float]]:
    states = {}

    def run(name: str) -> None:
        step, mods = calls[name]
        states[name] = step.run(fm.mla(SCALE, backend=backend, **mods))

    times = race({name: partial(run, name) for name in calls})
    errors = {name: step.error(states[name], **mods) for name, (step, mods) in calls.items()}
    return {"times": times, "errors": errors}


def main() -> None:
    parser = command.new_parser("benchmarks.mods", __doc__)
    parser.add_argument("--backend", choices=("auto", "triton"), default="auto")
    options, report = parser.parse_args(), {}
    machine = command.start()

    def show(name: str, calls: Mapping[str, tuple[Step, Mods]]) -> None:
        found = report[name] = measure(options.backend, calls)
        plain, *others = found["times"].values()
        cells = (f"{us:,.1f} ({us / plain:.2f})" for us in others)
        command.print_row(name, f"{plain:,.1f}", *cells)

    command.print_header("µs", "Plain", "Soft cap", "Tree mask", "ALiBi")
    for name, (heads, requests, new, length, nodes) in ROWS.items():
        step = new_step(heads, [new] * requests, [length] * requests, whole=new == length)
        kinds = {
            "plain": {},
            "soft cap": {"score_mod": fm.soft_cap(30)},
            "tree mask": binary_tree(requests, nodes, length),
            "ALiBi": {"score_mod": fm.alibi(heads)},
        }
        show(name, {kind: (step, mods) for kind, mods in kinds.items()})

    command.print_header("µs", "Plain", "Documents", "A tree of every token")
    step, document = new_step(16, [8192], [8192], whole=True), ints(range(8192)) // 1000
    documents = {"mask_mod": lambda request, head, q_pos, k_pos: document[q_pos] == document[k_pos]}
    kinds = {"plain": {}, "documents": documents, "tree": binary_tree(1, 8192, 8192)}
    show("P2, from tables", {kind: (step, mods) for kind, mods in kinds.items()})

    command.print_header("µs", f"Plain, {WINDOW:,} keys", f"Window of {WINDOW:,} in {CONTEXT:,}")
    for heads, requests, new in WINDOWED:
        short, long = (
            new_step(heads, [new] * requests, [length + new - 1] * requests, whole=new > 1)
            for length in (WINDOW, CONTEXT)
        )
        calls = {"plain": (short, {}), "window": (long, {"mask_mod": fm.sliding_window(WINDOW)})}
        show(f"{heads} heads, {requests} × {new:,} new", calls)

    command.save(options.json, {"machine": machine, "problems": report})
    command.exit_if_wrong([name for name, x in report.items() if is_wrong(x["errors"].values())])


if __name__ == "__main__":
    main()
