"""vLLM's CPU worker, with stand-ins for the few compiled operators that it reaches."""

import contextlib
import os

import numpy as np
import torch
from vllm import _custom_ops as ops
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend
from vllm.v1.worker.cpu_worker import CPUWorker

import funcmla as fm
from funcmla.compiler import backends
from funcmla.interop.vllm import concat_and_cache_mla, gather_and_maybe_dequant_cache
from funcmla.transforms import sharing_cost
from funcmla_vllm import prefix
from tests.engine.sparse_models import record_index_keys


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # it binds memory to a NUMA node
        ops.concat_and_cache_mla = store_rows
        ops.indexer_k_quant_and_cache = store_index_keys
        ops.gather_and_maybe_dequant_cache = gather_and_maybe_dequant_cache
        TritonMLABackend.supported_dtypes = [torch.float32]  # it hosts our prefill backend
        mend_interpreter()
        if os.environ.get("LOSE_A_KEY"):
            lose_a_key()
        if os.environ.get("ALWAYS_SHARE"):  # no step that a CPU can run would be worth it
            prefix.FEWEST_EAGER_KEYS, sharing_cost.LAUNCHES, sharing_cost.IDLE_LAUNCHES = 0, -1, -1
        if os.environ.get("AS_ON_A_GPU"):
            as_on_a_gpu()
        super().__init__(*args, **kwargs)

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()


def store_rows(latent, rope, pages, slots, kv_cache_dtype, scale, skip_scale=False):
    if kv_cache_dtype == "fp8_ds_mla":
        store_packed((latent[: len(slots)], rope[: len(slots)]), pages, slots, "row")
    else:
        concat_and_cache_mla(latent, rope, pages, slots, kv_cache_dtype, scale, skip_scale)


def store_index_keys(keys, pages, slots, block, scale_format):
    record_index_keys(keys[slots >= 0])
    store_packed((keys, keys[:, :0]), pages, slots, "page")


def store_packed(rows, pages, slots, scales):
    """Each row is the last token of a request that has every page, in order."""
    rows, slots = [x[slots >= 0] for x in rows], slots[slots >= 0]
    widths = {"latent_dim": rows[0].shape[1], "rope_dim": rows[1].shape[1]}
    cache = fm.Cache(pages, **widths, format=fm.BlockScaled(scales=scales))
    table = torch.arange(len(pages), dtype=torch.int32).expand(len(slots), -1)
    batch = fm.host_batch([1] * len(slots), (slots + 1).tolist(), table)
    fm.append(cache, batch, tuple(rows), donate=True)


def lose_a_key():
    """Plants a fault: each prompt that follows cached keys is taken to be one key shorter."""
    host_batch = fm.host_batch

    def shorter(new, whole, table, **options):
        whole = [max(n, length - 1) for n, length in zip(new, whole, strict=True)]
        return host_batch(new, whole, table, **options)

    fm.host_batch = shorter


def as_on_a_gpu():
    """Runs funcmla's kernels, and matrix products that ignore the batch, as vLLM's switch gives."""
    chosen, linear = backends._for_device, torch.nn.functional.linear
    backends._for_device = lambda _, device: chosen("triton", device)
    torch.nn.functional.linear = lambda x, *parameters: torch.cat(
        [linear(row.clone(), *parameters) for row in x.split(1)]
    )
    # vLLM's interpreted bmm calls this, and BLAS sums a row in an order that depends on its place.
    np.matmul = lambda a, b, dtype=None: np.einsum("...ik,...kj->...ij", a, b, dtype=dtype)


def mend_interpreter():
    """Fills two gaps in Triton 3.9's interpreter, which only vLLM's DCP kernels meet."""
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

    InterpretedFunction.constexprs = property(
        lambda self: [n for n, kind in self.fn.__annotations__.items() if "constexpr" in str(kind)]
    )
    load = InterpreterBuilder.create_masked_load

    def masked_load(self, pointers, mask, *args, **kwargs):  # it widens a mask, then refuses it
        return load(self, pointers, TensorHandle(mask.data != 0, mask.dtype), *args, **kwargs)

    InterpreterBuilder.create_masked_load = masked_load
