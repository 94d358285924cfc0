"""Takes vLLM as far as building one layer's attention, in this process, for several settings.

Run it with a model's folder, a platform ("cpu" or a ROCm target), and a JSON list of settings. It
prints, for each, the backends or the model that were chosen, or the error.
"""

import json
import sys
from types import SimpleNamespace

import torch


def pretend_rocm(target):
    """vLLM's own ROCm platform then answers, on a machine without AITER or FlashAttention."""
    import vllm.platforms

    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(gcnArchName=target)
    from vllm.platforms.rocm import RocmPlatform

    vllm.platforms.current_platform = RocmPlatform()


def choose(config, layer):
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.backends.mla.prefill import get_mla_prefill_backend
    from vllm.v1.attention.selector import get_attn_backend

    stored = config.cache_config.cache_dtype
    with set_current_vllm_config(config):
        backend = get_attn_backend(576, torch.bfloat16, stored, **{"use_mla": True} | layer)
        common = 4, 576, 0.1, 1, None, None, stored, None, "decoder", None
        backend.get_impl_cls()(*common, None, 512, 128, 64, 192, 128, None)
        return [backend.get_name(), get_mla_prefill_backend(config).get_name()]


def choose_model(config):
    from vllm.model_executor.model_loader.utils import get_model_cls
    from vllm.models.deepseek_v32 import DeepseekV32ForCausalLM

    chosen = get_model_cls(config.model_config)
    is_theirs = isinstance(chosen.__new__(chosen, vllm_config=config), DeepseekV32ForCausalLM)
    return {"is vLLM's": is_theirs, "imported funcmla": "funcmla" in sys.modules}


def main(model, platform, settings):
    import vllm
    from vllm import EngineArgs

    fixed = {"attention_backend": "FUNCMLA", "skip_tokenizer_init": True, "max_model_len": 4096}
    configs = [
        EngineArgs(model, **fixed | x.get("engine", {})).create_engine_config() for x in settings
    ]
    found = {"imported funcmla before it was needed": "funcmla" in sys.modules, "outcomes": []}
    if platform != "cpu":
        pretend_rocm(platform)
    for config, setting in zip(configs, settings, strict=True):
        vllm.__version__ = setting.get("release", vllm.__version__)
        try:
            layer = setting.get("layer", {})
            outcome = choose_model(config) if "model" in setting else choose(config, layer)
            found["outcomes"].append(outcome)
        except ValueError as error:
            found["outcomes"].append(str(error))
    print("REPORT", json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
