"""One layer out of a checkpoint's directory."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch

from funcmla.core import checks
from funcmla.layer import block_scales
from funcmla.layer.config import LayerConfig
from funcmla.layer.files import Tensors, read_json
from funcmla.layer.hf_config import weight_block_size
from funcmla.layer.params import Device, LayerParams, stored_names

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
    """Returns attention layer number `layer` of a Hugging Face checkpoint, and reads no other.

    `config` defaults to the directory's `config.json`, and `dtype` to the stored one. Float8
    weights are widened, as in `LayerParams.from_state_dict`.
    """
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"directory must be a path, got {type(directory).__name__}")
    layer, directory = checks.integer("layer", layer), Path(directory)
    if not directory.is_dir():
        raise FileNotFoundError(
            f"{directory} is not a directory; give the local one that holds config.json and the "
            "weights, as nothing is downloaded"
        )
    config = LayerConfig.from_hf(directory, layer=layer) if config is None else config
    checks.instance("config", config, LayerConfig)
    tensors = Tensors(directory)
    prefix = _prefix(tensors.files, layer)
    names = [*stored_names(config, tensors.files, prefix).values()]
    scales = [found for name in names if (found := name + block_scales.SUFFIX) in tensors.files]
    # The blocks are the checkpoint's own, whatever config the caller gives.
    if scales and (file := directory / "config.json").is_file():
        block = weight_block_size(read_json(file)) or config.weight_block_size
        config = replace(config, weight_block_size=block)
    state = {name: tensors.read(name) for name in names + scales}
    return LayerParams.from_state_dict(config, state, prefix, dtype=dtype, device=device)


def _prefix(names: Collection[str], layer: int) -> str:
    prefixes: dict[int, set[str]] = {}
    for name in names:
        # LongCat numbers the layers of its multi-token predictor from 0 as well.
        if (match := _ATTENTION.match(name)) and "mtp" not in name.split("."):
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
