"""What the benchmark commands share: their options, their first lines and how they end."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from benchmarks.loading import Peers, load_peers


def input_file(text: str) -> Path:
    if not (path := Path(text)).is_file():
        raise argparse.ArgumentTypeError(f"{path} is not a file")
    return path


def output_file(text: str) -> Path:
    """Refused at once, so that a run's results are not lost at its end."""
    if (path := Path(text)).is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{path} must name a file in a folder that exists")
    return path


def new_parser(name: str, about: str | None, peers: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {name}", description=about)
    parser.add_argument("--json", type=output_file, help="also write every time and error here")
    if peers:
        parser.add_argument(
            "--peers", type=input_file, help="an archive from python -m benchmarks.pack_peers"
        )
    return parser


def start() -> str:
    """Prints and returns the card and the versions."""
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a GPU, and PyTorch sees none.")
    import triton

    card = torch.cuda.get_device_name()
    machine = f"{card}, PyTorch {torch.__version__}, Triton {triton.__version__}"
    print(machine)
    torch.manual_seed(0)
    return machine


def announced_peers(archive: Path | None) -> Peers:
    peers = load_peers(archive)
    for name, reason in peers.missing.items():
        print(f"Missing: {name} ({reason})")
    return peers


def print_header(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def save(path: Path | None, report: Mapping[str, object]) -> None:
    if path:
        path.write_text(json.dumps(report, indent=1))


def exit_if_wrong(problems: Sequence[str]) -> None:
    if problems:
        sys.exit(f"funcmla's output is wrong on {'; '.join(problems)}")
