"""Splits transformers' layers over several ranks, in the way that `models/sharding.py` splits ours.

A block is a module that ends in one all-reduce: an attention layer, an MLP, or a layer's experts. transformers'
`base_model_tp_plan` names the column- and row-parallel layers of the first two. Every expert is split along its
intermediate size, so the ranks' loads are equal however the tokens are routed. Any other module is whole on every rank.

transformers' own tensor parallelism is not used, since its DTensors would rule out our kernels and per-row adapters.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from sidebranch.checkpoints.pretrained import find_layer
from sidebranch.models.hosted.survey import probe_tokens, row_errors
from sidebranch.models.hosted.unshared import find_backbones
from sidebranch.models.sharding import INPUTS, OUTPUTS, Shard

_DIMS = {"colwise": OUTPUTS, "rowwise": INPUTS}
# In transformers' tensor-parallel plan, these styles mark a layer that every rank holds whole.
_REPLICATED = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
_PROBE_TOKENS = 8


@dataclass(frozen=True)
class _Slicing:
    """How one parameter is divided among the ranks."""

    shape: torch.Size  # of the whole parameter
    dim: int | None  # None for a bias that is added before an all-reduce, which is zero on every rank but rank 0.
    pieces: int = 1  # The number of concatenated tensors along `dim`, such as gate and up. Each is sliced by itself.

    def take(self, whole: Tensor, shard: Shard) -> Tensor:
        if self.dim is None:
            return whole if shard.rank == 0 else torch.zeros_like(whole)
        return self._view(whole, shard).clone(memory_format=torch.contiguous_format).flatten(self.dim, self.dim + 1)

    def gather(self, own: Tensor, shard: Shard) -> Tensor:
        """Returns the whole parameter, as the sum of every rank's slice among zeros."""
        whole = own.new_zeros(self.shape)
        view = self._view(whole, shard)
        view.copy_(own.reshape(view.shape))
        shard.all_reduce(whole)
        return whole

    def _view(self, whole: Tensor, shard: Shard) -> Tensor:
        return whole if self.dim is None else shard.slice(whole.unflatten(self.dim, (self.pieces, -1)), self.dim + 1)


@dataclass(frozen=True)
class _Block:
    slicings: Mapping[str, _Slicing]  # by each parameter's name within the block
    summed: str = ""  # The child whose output is a partial sum, or "" for the block itself.
    sizes: Mapping[str, int] = field(default_factory=dict)  # The block's share of `HostedSplit.sizes`.


class HostedSplit:
    """Where a model's layers are split. Only the model's structure is read, so it may be on the meta device."""

    def __init__(self, model: Any) -> None:
        self._model_type = type(model)
        self.blocks: dict[str, _Block] = {}  # by the module's name
        for backbone in find_backbones(model)[-1:]:
            [prefix] = (name for name, module in model.named_modules() if module is backbone)
            plan = backbone.config.base_model_tp_plan or {}
            for name, module in backbone.named_modules():
                if block := _as_experts(module) or _as_planned(module, re.sub(r"\b\d+\b", "*", name), plan):
                    self.blocks[f"{prefix}.{name}"] = replace(block, sizes=_name_sizes(name, block, backbone.config))
        self._slicings = {
            f"{name}.{inner}": slicing
            for name, block in self.blocks.items()
            for inner, slicing in block.slicings.items()
        }

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes that the number of ranks must divide, by the config's name for each if it is known."""
        return {key: size for block in self.blocks.values() for key, size in block.sizes.items()}

    @property
    def expert_sizes(self) -> dict[str, int]:
        """Those of `sizes` that are the experts' intermediate sizes."""
        return {key: size for block in self.blocks.values() if not block.summed for key, size in block.sizes.items()}

    def dim_of(self, layer: str) -> int | None:
        """Returns the dimension along which a linear layer's weight is split, or None if the layer is whole."""
        slicing: _Slicing | None = find_layer(self._slicings, f"{layer}.weight")
        return slicing.dim if slicing else None

    def take(self, name: str, tensor: Tensor, shard: Shard) -> Tensor:
        """Returns a rank's part of a parameter. A tensor that is not split, or is sliced already, stays as it is."""
        slicing: _Slicing | None = find_layer(self._slicings, name)
        return slicing.take(tensor, shard) if slicing and tensor.shape == slicing.shape else tensor

    @contextmanager
    def slicing_weights(self, shard: Shard) -> Iterator[None]:
        """Slices each parameter as transformers assigns it, after any renaming or merging of the stored tensors."""
        models: list[nn.Module] = []
        names: dict[nn.Module, str] = {}

        def note_model(parent: nn.Module, name: str, child: nn.Module | None) -> None:
            if type(parent) is self._model_type and not models:
                models.append(parent)

        def slice_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            if parameter.is_meta or not models:  # The model is still being built.
                return
            if module not in names:
                names.update((each, path) for path, each in models[0].named_modules())
            parameter.data = self.take(f"{names.get(module)}.{name}", parameter.data, shard)
            if type(module) is nn.Linear and name == "weight":
                module.out_features, module.in_features = parameter.shape

        with (
            register_module_module_registration_hook(note_model),
            register_module_parameter_registration_hook(slice_parameter),
        ):
            yield

    def sum_outputs(self, model: Any, shard: Shard) -> None:
        """Adds an all-reduce to the end of each block, after any LoRA's hook.

        The all-reduces run only within a pass of the whole model. So a check at load may call a block by itself on some
        ranks and not on others, without leaving a collective unpaired.
        """
        passes: list[nn.Module] = []

        def sum_output(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            return shard.sum(output) if passes else output

        backbone = find_backbones(model)[-1]
        backbone.register_forward_pre_hook(lambda module, _: passes.append(module))
        backbone.register_forward_hook(lambda *_: passes.clear(), always_call=True)
        for name, block in self.blocks.items():
            model.get_submodule(name).get_submodule(block.summed).register_forward_hook(sum_output)

    @torch.no_grad()
    def find_fault(self, model: Any, shard: Shard, longest: int) -> str | None:
        """Compares the first block of each class with the same block unsplit, and describes any difference.

        A plan says nothing of what a family computes between its layers, such as a norm across all the heads.
        """
        for name, slicing in self._slicings.items():
            if slicing.dim is not None and model.get_parameter(name).shape == slicing.shape:
                return f"transformers loaded {name} in a way that left it whole"
        samples = {type(model.get_submodule(name)): name for name in reversed(self.blocks)}
        calls: dict[str, tuple[Any, Any, Tensor]] = {}

        def record(name: str, module: nn.Module, arguments: Any, keywords: Any, output: Any) -> None:
            calls[name] = arguments, keywords, _first(output).clone()

        table = model.get_input_embeddings().weight
        with ExitStack() as undo:
            for name in samples.values():
                module = model.get_submodule(name)
                undo.enter_context(module.register_forward_hook(partial(record, name), with_kwargs=True))
                for layer in module.modules():
                    if "forward" in vars(layer):  # An unmerged LoRA's `forward` has its own copy of the weight.
                        undo.callback(setattr, layer, "forward", vars(layer).pop("forward"))
            tokens = probe_tokens(min(_PROBE_TOKENS, longest), len(table), table.device)
            find_backbones(model)[0](input_ids=tokens[None], use_cache=False)
            for name, (arguments, keywords, found) in list(calls.items()):
                module = model.get_submodule(name)
                slicings = self.blocks[name].slicings
                whole = {inner: each.gather(module.get_parameter(inner), shard) for inner, each in slicings.items()}
                expected = _first(torch.func.functional_call(module, whole, arguments, keywords))
                error = row_errors(found, expected).max()
                if error > (1e-4 if table.dtype == torch.float32 else 0.05):
                    return f"once split, the output of {name} is off by {error:.1e} of its size"
        return None


def _first(output: Any) -> Tensor:
    first: Tensor = output if isinstance(output, Tensor) else output[0]
    return first


def _as_planned(module: nn.Module, pattern: str, plan: Mapping[str, str]) -> _Block | None:
    """Describes a module whose children in the plan are column-parallel layers and one row-parallel layer."""
    members: dict[str, Any] = dict(module.named_children()) | dict(module.named_parameters(recurse=False))
    styles = {name: plan[key] for name in members if (key := f"{pattern}.{name}") in plan}
    dims = {name: _DIMS.get(style) for name, style in styles.items() if style not in _REPLICATED}
    summed = [name for name, dim in dims.items() if dim == INPUTS]
    if len(summed) != 1 or set(dims.values()) != {OUTPUTS, INPUTS}:
        return None
    slicings = {}
    for name, dim in dims.items():
        if type(member := members[name]) is nn.Linear:
            slicings[f"{name}.weight"] = _Slicing(member.weight.shape, dim)
            if member.bias is not None:
                slicings[f"{name}.bias"] = _Slicing(member.bias.shape, dim if dim == OUTPUTS else None)
        elif isinstance(member, nn.Parameter) and dim == OUTPUTS:  # One value for each head, as attention sinks have.
            slicings[name] = _Slicing(member.shape, dim)
        else:
            return None
    return _Block(slicings, summed[0])


def _as_experts(module: Any) -> _Block | None:
    """Describes a module that holds a layer's experts in transformers' common layout, as stacks of matrices."""
    if not hasattr(module, "is_transposed") or getattr(module, "has_post_expert_norm", False):
        return None
    outputs, inputs = (2, 1) if module.is_transposed else (1, 2)
    up = "gate_up_proj" if module.has_gate else "up_proj"
    # If gate and up are concatenated, each half must be sliced by itself. Older transformers has no flag for that, but
    # there every layout that is not transposed is concatenated.
    is_concatenated = getattr(module, "is_concatenated", not module.is_transposed)
    pieces = 2 if module.has_gate and is_concatenated else 1
    layouts = {up: (outputs, pieces), f"{up}_bias": (1, pieces), "down_proj": (inputs, 1), "down_proj_bias": (None, 1)}
    parameters = dict(module.named_parameters(recurse=False))
    if not {up, "down_proj"} <= parameters.keys() <= layouts.keys():
        return None
    return _Block({name: _Slicing(parameter.shape, *layouts[name]) for name, parameter in parameters.items()})


def _name_sizes(name: str, block: _Block, config: Any) -> dict[str, int]:
    """Returns the sizes that a block's split divides, under the config's names for them if it has any."""
    numbers = {key: value for key, value in config.to_dict().items() if type(value) is int}
    # For an MLP it is enough to check the input width of its down projection, since its other split sizes are multiples
    # of that width.
    summed = block.slicings[f"{block.summed}.weight" if block.summed else "down_proj"]
    assert summed.dim is not None
    width = summed.shape[summed.dim]
    if re.search("attn|attention", name.rpartition(".")[2]):
        return {
            key: value for key, value in numbers.items() if re.fullmatch(r"num_\w*(attention|key_value)_heads", key)
        }
    keys = [key for key, value in numbers.items() if "intermediate" in key and value == width]
    return {keys[0] if keys else f"intermediate size in {name}": width}
