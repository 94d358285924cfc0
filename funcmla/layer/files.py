"""Reading a checkpoint's files. Whatever is wrong with one, the error names it."""

import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# In the order in which transformers prefers them.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist; is the checkpoint's download complete?")
    try:
        yield
    except (PermissionError, MemoryError):
        raise
    # A damaged pickle can raise nearly any class of exception.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"cannot read {path}, which is not {kind} ({cause}); correct it or download it again"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    with _reading(path, "JSON"):
        found = json.loads(path.read_bytes())
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(found).__name__}")
    return found


class Tensors:
    """A directory's tensors by name. A shard is opened only when one of its tensors is read."""

    def __init__(self, directory: Path) -> None:
        self._opened: dict[Path, dict[str, Callable[[str], Any]]] = {}
        path = next((directory / name for name in WEIGHTS if (directory / name).is_file()), None)
        if path is None:
            raise FileNotFoundError(
                f"{directory} has none of {', '.join(WEIGHTS)}; for weights in another format, "
                "load them and use LayerParams.from_state_dict"
            )
        if path.suffix != ".json":
            self.files = dict.fromkeys(self._readers(path), path)
            return
        index = read_json(path).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(x, str) for x in index.values()):
            raise ValueError(f"{path} must have a weight_map from tensors' names to files' names")
        shards = {file: directory / file for file in set(index.values())}
        self.files = {name: shards[file] for name, file in index.items()}

    def read(self, name: str) -> Tensor:
        path = self.files[name]
        if (reader := self._readers(path).get(name)) is None:
            raise ValueError(
                f"the index puts {name} in {path}, which lacks it; use the files of one revision"
            )
        with _reading(path, f"a file with the tensor {name}"):
            # What either reader returns is mapped from the file, which may be rewritten later.
            return Tensor.detach(reader(name)).clone()

    def _readers(self, path: Path) -> dict[str, Callable[[str], Any]]:
        if path not in self._opened:
            self._opened[path] = _open(path)
        return self._opened[path]


def _open(path: Path) -> dict[str, Callable[[str], Any]]:
    if path.suffix == ".safetensors":
        from safetensors import safe_open

        with _reading(path, "a safetensors file"):
            file: Any = safe_open(path, framework="pt")
            return dict.fromkeys(file.keys(), file.get_tensor)
    with _reading(path, "a PyTorch file that holds only tensors"):
        # Only the zip format, which PyTorch has written since 1.6, can be mapped.
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise ValueError(f"{path} must map names to tensors, got a {type(state).__name__}")
    return dict.fromkeys(state, state.__getitem__)
