"""funcmla's values for a vLLM configuration."""

from functools import cache
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_dcp_group
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

import funcmla as fm


class Options(NamedTuple):
    """Those of `--additional-config`."""

    max_keys: int
    shared_prefix: bool


class Functions(NamedTuple):
    decode: Any  # over this rank's keys alone, as vLLM merges the ranks' states itself
    mla: Any  # for prompts, and for decodes that may share a prefix


class Settings(NamedTuple):
    limits: fm.Limits
    max_keys: int
    shard: fm.Shard
    group: Any  # the ranks that share the context, or None
    invariant: bool

    def functions(self, scale: float) -> Functions:
        return _functions(scale, self.max_keys, self.group, self.invariant)


@cache
def _functions(scale: float, max_keys: int, group: Any, invariant: bool) -> Functions:
    """The layers share these, because a batch keeps its plans and launches for each function."""
    heads = "replicated" if group is None else "sharded"
    mla = fm.mla(scale, max_keys=max_keys, group=group, heads=heads, invariant=invariant)
    return Functions(fm.jit(fm.attention(scale), invariant=invariant), mla)


def settings_of(config: VllmConfig, page_size: int, sharded: bool) -> Settings:
    scheduler, shard, group = config.scheduler_config, fm.Shard(), None
    limits = fm.Limits(
        tokens=scheduler.max_num_batched_tokens,
        requests=scheduler.max_num_seqs,
        seq_len=config.model_config.max_model_len,
    )
    if sharded:
        ranks, interleave = get_dcp_group(), config.parallel_config.cp_kv_cache_interleave_size
        shard = fm.Shard(ranks.rank_in_group, ranks.world_size, interleave)
        group = ranks.device_group
    # A chunk holds at least a page from every rank.
    max_keys = max(chosen_options(config).max_keys, page_size * shard.world)
    return Settings(limits, max_keys, shard, group, envs.VLLM_BATCH_INVARIANT)


def vllm_max_keys(config: VllmConfig) -> int:
    """Returns the size of chunk for which vLLM's profiling run sets memory aside."""
    return int(MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(config))


def chosen_options(config: VllmConfig) -> Options:
    extra = config.additional_config
    given = extra.get("funcmla", {}) if isinstance(extra, dict) else {}
    defaults = {"max_keys": vllm_max_keys(config), "shared_prefix": True}
    match defaults | given if isinstance(given, dict) else given:
        case {"max_keys": keys, "shared_prefix": bool(shared), **others} if (
            type(keys) is int and keys > 0 and not others
        ):
            return Options(keys, shared)
    raise ValueError(
        f'--additional-config has "funcmla": {given!r}; its options are a positive integer and a '
        'boolean, as in {"funcmla": {"max_keys": 16384, "shared_prefix": false}}'
    )
