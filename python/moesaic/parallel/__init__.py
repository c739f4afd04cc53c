"""Expert parallelism on torch.distributed. docs/expert-parallel.md is the manual."""

from moesaic.parallel.expert_parallel import Dispatched, ExpertParallel, Handle
from moesaic.parallel.transport import Pending

__all__ = ["Dispatched", "ExpertParallel", "Handle", "Pending"]
