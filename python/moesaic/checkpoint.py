"""Reads one layer's experts from a safetensors checkpoint."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import huggingface_hub
import safetensors
import torch
from torch import Tensor

from moesaic.quantized import QuantizedWeight
from moesaic.schemes import wrap_projection

_INDEX = "model.safetensors.index.json"
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ROLES = {
    "gate_proj": "gate",
    "w1": "gate",
    "up_proj": "up",
    "w3": "up",
    "v1": "up",
    "down_proj": "down",
    "w2": "down",
    "output_linear": "down",
    "gate_up_proj": "gate_up",
    "input_linear": "gate_up",
}
# For example: model.layers.3.mlp.experts . 7 . up_proj . weight_scale
_EXPERT_TENSOR = re.compile(
    r"(?P<module>(?:.*\.)?(?:experts|experts\.mlp|moe|block_sparse_moe))"
    r"(?:\.(?P<expert>\d+))?"
    rf"\.(?P<projection>{'|'.join(_ROLES)})(?:[._](?P<field>.+))?"
)


class ExpertWeights(NamedTuple):
    """One layer's experts, under the names that `moesaic.experts` and `moesaic.moe` give their arguments."""

    w1: Tensor | QuantizedWeight  # [E, 2I, H], or [E, I, H] ungated
    w2: Tensor | QuantizedWeight  # [E, H, I]
    b1: Tensor | None
    b2: Tensor | None
    interleaved: bool


def load_experts(
    path_or_repo: str | os.PathLike[str],
    layer: int | str,
    *,
    experts: range | None = None,
    device: torch.device | str = "cpu",
    revision: str | None = None,
) -> ExpertWeights:
    """Reads one layer's routed experts, and nothing else. Quantised weights stay quantised.

    Args:
        path_or_repo: a checkpoint's folder, one .safetensors file, or a Hugging Face repository, from which only
            the files that hold the layer are downloaded.
        layer: the layer's number, or the name of its experts, such as "mtp.layers.0.mlp.experts".
        experts: the experts to read, such as `ExpertParallel.local_experts`; by default all.
        device: where to put the weights.
        revision: the repository's branch, tag or commit.
    """
    with ExitStack() as open_files:
        checkpoint = _Checkpoint(os.fspath(path_or_repo), revision, open_files)
        return _Layer(checkpoint, layer, experts, torch.device(device)).read()


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"moesaic.load_experts: {message}")


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, safetensors.SafetensorError) as error:
        raise ValueError(f"moesaic.load_experts: cannot read {what}: {error}") from error


class _Checkpoint:
    """The configuration and the named tensors of a folder, a file or a repository."""

    def __init__(self, source: str, revision: str | None, open_files: ExitStack) -> None:
        path = Path(source).expanduser()
        is_repository = not path.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None
        if not path.exists() and (not is_repository or path.suffix == ".safetensors"):
            raise FileNotFoundError(f"moesaic.load_experts: {source} does not exist.")
        self.source = source
        self._revision = revision
        self._folder = None if is_repository else path if path.is_dir() else path.parent
        self._open_files = open_files
        self._readers: dict[str, Any] = {}

        config = self._json("config.json")
        self.config = {**config, **(config.get("text_config") or {})}
        self.quantization = self.config.get("quantization_config") or self._modelopt_quantization()
        index = {} if path.is_file() else self._json(_INDEX)
        if index:
            if not isinstance(index.get("weight_map"), dict):
                _refuse(f"{_INDEX} of {source} has no weight_map.")
            self.file_of: dict[str, str] = index["weight_map"]
        else:
            files = [path.name] if path.is_file() else sorted(file.name for file in path.glob("*.safetensors"))
            if "model.safetensors" in files or not files:
                files = ["model.safetensors"]
            self.file_of = {name: file for file in files for name in self._reader(file).offset_keys()}

    def tensor(self, name: str) -> Tensor:
        """A view of the mapped file."""
        if name not in self.file_of:
            _refuse(f"{self.source} has no tensor {name}.")
        reader = self._reader(self.file_of[name])
        with _reading(f"{name} from {self.file_of[name]}"):
            return reader.get_tensor(name)

    def _modelopt_quantization(self) -> dict[str, Any]:
        settings = self._json("hf_quant_config.json")
        return {"quant_method": "modelopt", **settings.get("quantization", {})} if settings else {}

    def _find(self, file: str) -> Path | None:
        if Path(file).is_absolute() or ".." in Path(file).parts:
            _refuse(f"{_INDEX} names the file {file}, which is outside the checkpoint.")
        if self._folder is not None:
            return self._folder / file if (self._folder / file).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.source, file, revision=self._revision))
        except huggingface_hub.errors.EntryNotFoundError:
            if file == "config.json":  # every model has one, so the hub's own account of the failure is the better one
                raise
            return None

    def _json(self, file: str) -> dict[str, Any]:
        path = self._find(file)
        with _reading(path):
            contents = {} if path is None else json.loads(path.read_bytes())
            if not isinstance(contents, dict):
                raise ValueError("expected a JSON object.")
            return contents

    def _reader(self, file: str) -> Any:
        if file not in self._readers:
            path = self._find(file)
            if path is None:
                raise FileNotFoundError(f"moesaic.load_experts: {self.source} has no file {file}.")
            with _reading(f"{path}, which may be truncated"):
                self._readers[file] = self._open_files.enter_context(safetensors.safe_open(path, "pt"))
        return self._readers[file]


class _Layer:
    """The expert tensors of one layer, whichever layout they are in."""

    def __init__(self, checkpoint: _Checkpoint, layer: int | str, experts: range | None, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self.module, matches = self._find(layer)
        self.projections = {_ROLES[match["projection"]]: match["projection"] for match in matches}
        # For each role and field, the end of the tensor's name.
        self.fields: dict[str, dict[str, str]] = defaultdict(dict)
        for match in matches:
            field = match["field"] or "weight"
            self.fields[_ROLES[match["projection"]]][field] = match.string[match.start("projection") :]
        self.separate = any(match["expert"] for match in matches)
        # LongCat's module has unused gate and up matrices for its identity experts.
        self.unused = checkpoint.config.get("zero_expert_num") or 0
        counted = [match for match in matches if not self.unused or _ROLES[match["projection"]] == "down"]
        numbers = [int(match["expert"]) for match in counted if match["expert"]]
        self.flat = "v1" in self.projections.values()
        self.count = self._count(max(numbers, default=-1) + 1)
        self.experts = range(self.count) if experts is None else experts
        if not self.experts or self.experts.step < 1 or self.experts[0] < 0 or self.experts[-1] >= self.count:
            _refuse(f"experts is {experts}, expected some of range({self.count}), in ascending order.")

    def read(self) -> ExpertWeights:
        first = ["gate_up"] if "gate_up" in self.fields else ["gate", "up"] if "gate" in self.fields else ["up"]
        for role in (*first, "down"):
            if role not in self.fields:
                _refuse(f"{self.module} has {' and '.join(self.projections.values())}, but no {role} projection.")
        w1, b1 = self._projection(first)
        w2, b2 = self._projection(["down"])
        if self.flat:
            w2 = w2.mT
        if first == ["gate_up"] and w1.shape[1:] == (w2.shape[2], 2 * w2.shape[1]):
            w1, w2 = w1.mT, w2.mT
        rows = w2.shape[2] * (1 if first == ["up"] else 2)
        if w1.shape[1:] != (rows, w2.shape[1]):
            _refuse(f"the projections of {self.module} do not fit together: {list(w1.shape)} and {list(w2.shape)}.")
        return ExpertWeights(w1, w2, b1, b2, self._interleaved())

    def _find(self, layer: int | str) -> tuple[str, list[re.Match[str]]]:
        by_module = defaultdict(list)
        for match in filter(None, map(_EXPERT_TENSOR.fullmatch, self.checkpoint.file_of)):
            by_module[match["module"]].append(match)
        if isinstance(layer, str):
            found = [module for module in by_module if f"{module}.".startswith(f"{layer}.")]
        else:
            found = [module for module in by_module if re.findall(r"(?:^|\.)(\d+)\.", module)[:1] == [str(layer)]]
            found = [module for module in found if "mtp" not in module.split(".")]
        if len(found) > 1:
            _refuse(f"layer {layer!r} could be any of {', '.join(found)}; pass one of these names as layer.")
        if not found:
            modules = sorted(by_module, key=lambda module: (len(module), module))
            others = f"Its experts run from {modules[0]} to {modules[-1]}." if modules else "It has no experts."
            _refuse(f"{self.checkpoint.source} has no experts in layer {layer!r}. {others}")
        return found[0], by_module[found[0]]

    def _count(self, numbered: int) -> int:
        """The configuration has a say so that a missing last expert is noticed."""
        config = self.checkpoint.config
        config = {**config, **(config.get("ffn_config") or {})}
        configured = next((config[key] for key in _EXPERT_COUNTS if isinstance(config.get(key), int)), 0)
        if self.separate:
            return max(numbered, configured)
        if self.flat:
            return configured or _refuse(f"the shape of {self.module} needs moe_num_experts from config.json.")
        ends = next(iter(self.fields.get("down", {}).values()), "down_proj")
        return len(self.checkpoint.tensor(f"{self.module}.{ends}"))

    def _interleaved(self) -> bool:
        model_type = self.checkpoint.config.get("model_type")
        fields = self.fields.get("gate_up", {})
        if model_type is None and "bias" in fields and "blocks" not in fields:
            _refuse(f"whether {self.module} interleaves gate and up needs model_type from config.json.")
        return "blocks" in fields or (bool(fields) and model_type == "gpt_oss")

    def _projection(self, roles: Sequence[str]) -> tuple[Tensor | QuantizedWeight, Tensor | None]:
        """Gate and up are stacked as if they were neighbouring experts, so joining them needs no second copy."""
        ends = {field: end for role in roles for field, end in self.fields[role].items()}
        stacks = {field: self._stack(roles, field) for field in ends}
        bias = stacks.pop("bias", None)
        name = f"{self.module}{f'.{self.experts[0]}' if self.separate else ''}.{self.projections[roles[0]]}"
        with _reading(name):
            weight = wrap_projection(name, stacks, self.checkpoint.quantization, fused=roles[0] == "gate_up")
        if isinstance(weight, QuantizedWeight):
            weight = weight.merge_experts(len(roles))
        else:
            weight = weight.unflatten(0, (-1, len(roles))).flatten(1, 2)
        return weight, None if bias is None else bias.view(len(self.experts), -1)

    def _stack(self, roles: Sequence[str], field: str) -> Tensor:
        pieces = [self._piece(expert, role, field) for expert in self.experts for role in roles]
        first_name, first = pieces[0]
        stack = first.new_empty((len(pieces), *first.shape), device=self.device)
        for slot, (name, piece) in zip(stack, pieces, strict=True):
            if (piece.dtype, piece.shape) != (first.dtype, first.shape):
                _refuse(
                    f"{name} is {piece.dtype} {list(piece.shape)}, but {first_name} is {first.dtype} "
                    f"{list(first.shape)}."
                )
            slot.copy_(piece)
        return stack

    def _piece(self, expert: int, role: str, field: str) -> tuple[str, Tensor]:
        end = self.fields[role].get(field, f"{self.projections[role]}.{field}")
        name = f"{self.module}.{expert}.{end}" if self.separate else f"{self.module}.{end}"
        tensor = self.checkpoint.tensor(name)
        if self.separate or tensor.ndim == 0:
            return name, tensor
        if self.flat and len(tensor) % self.count == 0:
            tensor = tensor.unflatten(0, (self.count, -1))
        if len(tensor) not in (self.count, self.count + self.unused):
            _refuse(f"{name} has shape {list(tensor.shape)}, expected {self.count} experts along its first axis.")
        return name, tensor[expert]
