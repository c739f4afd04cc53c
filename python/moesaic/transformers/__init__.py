"""Importing this package makes `experts_implementation="moesaic"` available in transformers.

Models that do not ask for that implementation are not affected.
"""

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from moesaic.transformers.experts import experts_forward
from moesaic.transformers.install import install
from moesaic.transformers.quantizers import Fp8Quantizer, Mxfp4Quantizer
from moesaic.transformers.replace import NAME, selects_moesaic


def _install_while_building(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Reaches the routers and experts that transformers' own hook does not, before anything wraps them."""
    if isinstance(parent, PreTrainedModel) and child is not None and not isinstance(child, PreTrainedModel):
        config = getattr(parent, "config", None)
        if selects_moesaic(config):
            install(child, config=config)


ExpertsInterface.register(NAME, experts_forward)
FP8ExpertsInterface.register(NAME, experts_forward)
AUTO_QUANTIZER_MAPPING.update(fp8=Fp8Quantizer, mxfp4=Mxfp4Quantizer)
nn.modules.module.register_module_module_registration_hook(_install_while_building)
