"""A platform that runs vLLM's ordinary wheel without a GPU, and without any of its binaries.

The scheduler, the block manager, the GPU model runner, the MLA layer and DCP are vLLM's own. The
runner's small Triton kernels run in Triton's interpreter.
"""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum


class Platform(CpuPlatform):
    _enum = PlatformEnum.OOT  # so that layers use their PyTorch forms, and not the CPU build's C++

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """CpuPlatform's would turn off chunked prefill and prefix caching for MLA."""
        vllm_config.parallel_config.worker_cls = "tests.engine.cpu_worker.Worker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        wanted = attn_selector_config._asdict() | {"device_capability": None}
        if reasons := selected_backend.get_class().validate_configuration(**wanted):
            raise ValueError(reasons)
        return selected_backend.get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        raise ValueError("like ROCm without AITER or FlashAttention, this has no prefill backend")
