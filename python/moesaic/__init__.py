"""Mixture-of-experts kernels for PyTorch, on CPU and CUDA."""

from moesaic._dispatch import Backend, backends, use_backend
from moesaic.activation import Activation
from moesaic.checkpoint import ExpertWeights, load_experts
from moesaic.operators import Permuted, activate, experts, grouped_gemm, moe, permute, route, unpermute
from moesaic.quantized import QuantizedWeight
from moesaic.quantizer import quantize

__all__ = [
    "Activation",
    "Backend",
    "ExpertWeights",
    "Permuted",
    "QuantizedWeight",
    "activate",
    "backends",
    "experts",
    "grouped_gemm",
    "load_experts",
    "moe",
    "permute",
    "quantize",
    "route",
    "unpermute",
    "use_backend",
]
