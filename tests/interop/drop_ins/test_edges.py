"""What every drop-in refuses, and that each compiles and imports without Triton."""

import subprocess
import sys

import pytest
import torch

from funcmla.interop import flash_attn, flash_mla, vllm
from funcmla.interop.lse import to_state
from tests.interop.drop_ins.calls import (
    HEADS,
    LATENT,
    WIDTH,
    ints,
    merge_call,
    mla_call,
    read_call,
    varlen_call,
    write_call,
)


def state_call(device):
    out = torch.zeros(3, 2, 1, device=device)
    return {"out": out, "lse": out[..., 0].T, "heads_first": True}, None


CALLS = {
    "flash_mla": (flash_mla.flash_mla_with_kvcache, mla_call),
    "flash_attn": (flash_attn.flash_attn_varlen_func, varlen_call),
    "vllm": (vllm.flash_attn_varlen_func, varlen_call),
    "merge": (vllm.merge_attn_states, merge_call),
    "write": (vllm.concat_and_cache_mla, write_call),
    "read": (vllm.gather_and_maybe_dequant_cache, read_call),
    "to_state": (to_state, state_call),
}
SOME = torch.ones(1)
UNSUPPORTED = {
    "flash_mla": {
        "is_fp8_kvcache": True,
        **dict.fromkeys(["kv_format", "attn_sink", "topk_length", "extra_topk_length"], SOME),
        **dict.fromkeys(["extra_k_cache", "extra_indices_in_kvcache"], SOME),
    },
    "flash_attn": {"dropout_p": 0.1, "block_table": SOME},
    "vllm": {
        "dropout_p": 0.1,
        "cp_world_size": 2,
        "cp_rank": 1,
        **dict.fromkeys(["block_table", "q_v", "seqused_k", "cp_tot_seqused_k", "s_aux"], SOME),
        **dict.fromkeys(["q_descale", "k_descale", "v_descale", "output_scale", "mask_mod"], SOME),
        **dict.fromkeys(["block_sparse_tensors", "aux_tensors", "aux_tensor_leading_dims"], SOME),
        **dict.fromkeys(["dynamic_causal", "gather_kv_indices", "gather_kv_valid_length"], SOME),
    },
    "write": {"kv_cache_dtype": "fp8_ds_mla"},
    "read": {"kv_cache_dtype": "fp8_e5m2"},
}


@pytest.mark.parametrize(
    ("which", "option"), [(which, option) for which, all_ in UNSUPPORTED.items() for option in all_]
)
def test_an_unsupported_option_is_named(device, which, option):
    function, make = CALLS[which]
    with pytest.raises(NotImplementedError, match=option):
        function(**make(device)[0] | {option: UNSUPPORTED[which][option]})


@pytest.mark.parametrize(
    ("which", "argument", "spoil"),
    [
        ("flash_mla", "q", lambda q: q[0]),
        ("flash_mla", "k_cache", lambda cache: cache[..., 1:]),
        ("flash_mla", "k_cache", lambda cache: cache.expand(-1, -1, 3, -1)),
        ("flash_mla", "k_cache", lambda cache: cache.to(torch.float8_e4m3fn)),
        ("flash_mla", "cache_seqlens", lambda lengths: lengths[:1]),
        ("flash_mla", "block_table", lambda table: table[:1]),
        ("flash_mla", "block_table", lambda table: table.to("meta")),
        ("flash_mla", "head_dim_v", lambda _: WIDTH + 1),
        ("flash_mla", "out", lambda _: torch.zeros(2, 1, HEADS, WIDTH)),
        ("flash_attn", "cu_seqlens_q", lambda offsets: offsets.long()),
        ("vllm", "cu_seqlens_k", lambda _: None),
        ("vllm", "out", lambda _: torch.zeros(13, HEADS, LATENT).half()),
        ("vllm", "causal", lambda _: "no"),
        ("vllm", "fa_version", lambda _: 1),
        ("merge", "suffix_lse", lambda lse: lse.T),
        ("merge", "output_lse", lambda lse: lse[:, 1:]),
        ("merge", "prefix_output", lambda out: out[..., :1]),
        ("merge", "output", lambda out: out.half()),
        ("merge", "output_scale", lambda _: SOME),
        ("write", "k_pe", lambda rope: rope[:4]),
        ("write", "kv_cache", lambda cache: cache[..., 1:]),
        ("write", "kv_cache_dtype", lambda _: "fp8"),
        ("write", "slot_mapping", lambda slots: slots.float()),
        ("write", "slot_mapping", lambda slots: slots + 2),
        ("read", "dst", lambda dst: dst[:11]),
        ("read", "dst", lambda dst: dst.float()),
        ("read", "token_to_seq", lambda requests: requests + 1),
        ("read", "block_table", lambda table: table + 1),
        ("read", "seq_starts", lambda _: ints([8, 0, 0], "cpu")),
        ("to_state", "lse", lambda lse: lse.T),
        ("to_state", "base", lambda _: 10),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(which, argument, spoil):
    function, make = CALLS[which]
    call = make("cpu")[0]
    tensors = [value for value in call.values() if isinstance(value, torch.Tensor)]
    before = [tensor.clone() for tensor in tensors]
    with pytest.raises((ValueError, TypeError), match=argument):
        function(**call | {argument: spoil(call.get(argument))})
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("which", CALLS)
def test_torch_compile_traces_one_graph_with_the_same_effect(device, which):
    function, make = CALLS[which]
    effects = []
    for run in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        call = make(device)[0]
        effects.append((run(**call), [x for x in call.values() if isinstance(x, torch.Tensor)]))
    torch.testing.assert_close(*effects, rtol=0, atol=0, equal_nan=True)


def test_the_drop_ins_import_without_triton():
    names = "deep_gemm", "flash_mla", "flash_attn", "vllm"
    modules = ", ".join(f"funcmla.interop.{name}" for name in names)
    program = f"import sys; sys.modules['triton'] = None; import {modules}"
    subprocess.run([sys.executable, "-c", program], check=True)
