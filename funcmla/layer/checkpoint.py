"""One layer out of a directory of safetensors files."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from funcmla.core import checks
from funcmla.layer.config import LayerConfig
from funcmla.layer.hf_config import read_json
from funcmla.layer.params import Device, LayerParams, stored_names

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
# LongCat has two attention modules in a block, `self_attn.0` and `self_attn.1`.
_ATTENTION = re.compile(r"((?:.*\.)?layers\.(\d+)\.self_attn\.(?:([01])\.)?)kv_b_proj\.")


def load_layer(
    directory: str | os.PathLike[str],
    layer: int,
    *,
    config: LayerConfig | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> LayerParams:
    """Attention layer number `layer` of a Hugging Face checkpoint. No other tensor is read.

    `config` defaults to the directory's `config.json`, and `dtype` to the stored one.
    """
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"directory must be a path, got {type(directory).__name__}")
    layer, directory = checks.integer("layer", layer), Path(directory)
    if not directory.is_dir():
        raise FileNotFoundError(
            f"{directory} is not a directory; give the local one that holds config.json and the "
            "safetensors files, as nothing is downloaded"
        )
    config = LayerConfig.from_hf(directory) if config is None else config
    checks.instance("config", config, LayerConfig)
    files = _files_by_tensor(directory)
    prefix = _prefix(files, layer)
    state = {}
    for name in stored_names(config, files, prefix).values():
        with _opened(directory / files[name]) as file:
            # What safetensors returns is mapped from the file, which may be rewritten later.
            state[name] = file.get_tensor(name).clone()
    return LayerParams.from_state_dict(config, state, prefix, dtype=dtype, device=device)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"cannot read {path}: {error}; is its download complete?") from error


def _files_by_tensor(directory: Path) -> dict[str, str]:
    if (directory / SINGLE).is_file():
        with _opened(directory / SINGLE) as file:
            return dict.fromkeys(file.keys(), SINGLE)
    if (directory / INDEX).is_file():
        files = read_json(directory / INDEX).get("weight_map")
        return checks.instance(f"the weight_map of {directory / INDEX}", files, dict)
    raise FileNotFoundError(
        f"{directory} has neither {SINGLE} nor {INDEX}; for weights in another format, load them "
        "and use LayerParams.from_state_dict"
    )


def _prefix(names: Collection[str], layer: int) -> str:
    prefixes: dict[int, set[str]] = {}
    for name in names:
        if match := _ATTENTION.match(name):
            prefix, block, half = match.groups()
            number = int(block) if half is None else 2 * int(block) + int(half)
            prefixes.setdefault(number, set()).add(prefix)
    if layer not in prefixes:
        raise ValueError(
            f"layer is {layer}, but the checkpoint has self_attn.kv_b_proj for layers "
            f"{sorted(prefixes)}"
        )
    first, *others = sorted(prefixes[layer])
    if others:
        raise ValueError(
            f"layer {layer} could be {' or '.join([first, *others])}; choose with the prefix of "
            "LayerParams.from_state_dict"
        )
    return first
