"""Keeps FP8 and MXFP4 checkpoints quantised when a model is loaded with `experts_implementation="moesaic"`.

transformers expands them to 16 bits wherever its own kernels cannot run, and repacks MXFP4 where they can. These
quantisers are its own for every other implementation.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils import is_kernels_available

from moesaic.transformers import experts
from moesaic.transformers.install import install
from moesaic.transformers.replace import replace_forward, selects_moesaic


class _Selectable(HfQuantizer):
    """The check of the environment waits for the model, whose config shows which implementation was asked for."""

    quantization_config: Any
    ours = False
    _environment: dict[str, Any] | None = None

    def validate_environment(self, **kwargs: Any) -> None:
        if self.pre_quantized and not self.quantization_config.dequantize:
            self._environment = kwargs
        else:
            super().validate_environment(**kwargs)

    def preprocess_model(self, model: Any, *args: Any, **kwargs: Any) -> None:
        environment, self._environment = self._environment, None
        if environment is not None:
            self.ours = selects_moesaic(model.config)
            if not self.ours:
                super().validate_environment(**environment)
        super().preprocess_model(model, *args, **kwargs)


class Fp8Quantizer(_Selectable, FineGrainedFP8HfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, **kwargs)
        if not self.ours:
            return
        install(model, config=model.config)
        has_own_kernels = is_kernels_available() and torch.cuda.is_available()
        has_own_kernels = has_own_kernels and torch.cuda.get_device_capability() >= (8, 9)
        for module in model.modules():
            if isinstance(module, FP8Linear):
                replace_forward(module, _dense_on_cpu if has_own_kernels else experts.fp8_linear_forward, model.config)
            elif hasattr(module, "gate_up_proj_scale_inv"):
                _expect_two_grids(module)


def _expect_two_grids(module: Any) -> None:
    """A checkpoint's gate and up each end in a short block, where transformers expects one grid over both."""
    scales, rows = module.gate_up_proj_scale_inv, module.gate_up_proj.shape[1] // 2
    if module.block_size is not None and module.gate_up_proj.dtype == torch.float8_e4m3fn:
        shape = (len(scales), 2 * math.ceil(rows / module.block_size[0]), scales.shape[2])
        module.gate_up_proj_scale_inv = nn.Parameter(scales.new_empty(shape), scales.requires_grad)


def _dense_on_cpu(module: nn.Module, input: torch.Tensor) -> torch.Tensor | None:
    return None if input.is_cuda else experts.fp8_linear_forward(module, input)


class Mxfp4Experts(nn.Module):
    """gpt-oss's experts, with the tensors of the checkpoint under their own names."""

    has_bias = True
    is_concatenated = False
    _apply_gate = GptOssExperts._apply_gate
    forward = experts.gpt_oss_forward

    def __init__(self, plain: GptOssExperts) -> None:
        super().__init__()
        self.num_experts, self.alpha, self.limit = plain.num_experts, plain.alpha, plain.limit
        for name in ("gate_up_proj", "down_proj"):
            count, inputs, outputs = getattr(plain, name).shape
            grid = (count, outputs, inputs // 32)
            for suffix, shape in (("blocks", (*grid, 16)), ("scales", grid)):
                empty = torch.empty(shape, dtype=torch.uint8, device="meta")
                self.register_parameter(f"{name}_{suffix}", nn.Parameter(empty, requires_grad=False))
            self.register_parameter(f"{name}_bias", getattr(plain, f"{name}_bias"))


class Mxfp4Quantizer(_Selectable, Mxfp4HfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, *args: Any, **kwargs: Any) -> None:
        if not self.ours:
            super()._process_model_before_weight_loading(model, *args, **kwargs)
            return
        skipped = self.get_modules_to_not_convert(
            model, self.quantization_config.modules_to_not_convert, model._keep_in_fp32_modules
        )
        for name, module in list(model.named_modules()):
            if isinstance(module, GptOssExperts) and should_convert_module(name, skipped):
                model.set_submodule(name, Mxfp4Experts(module))
        install(model, config=model.config)

    def get_weight_conversions(self) -> Any:
        return [] if self.ours else super().get_weight_conversions()

    @property
    def is_trainable(self) -> bool:
        """Gradients pass through the experts to adapters elsewhere in the model."""
        return self.ours or super().is_trainable

    @property
    def is_compileable(self) -> bool:
        return self.ours or super().is_compileable
