"""Makes CPU tensors act as the simulated card's. A tensor is on the card if its storage has a block there."""

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.cuda.ordering import CUDA, block_of, is_on_card
from tests.cuda.strict import span

_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_FROM_PYTHON = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
_TAKE_HOST_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")
_GROUPED = ((torch.bfloat16, 9), (torch.bfloat16, 10))
_LARGEST_POISONED = 1 << 20


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


class Placing(TorchFunctionMode):
    """Answers for a tensor's device, and tells `Launching` where new tensors belong."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        card, keywords, name = self.card, dict(keywords or {}), getattr(function, "__name__", "")
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", None)
            is_known = attribute in _PROPERTIES and is_on_card(arguments[0])
            return _PROPERTIES[attribute] if is_known else function(*arguments)
        if function in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return self._move(function, *arguments, **keywords)
        if function in (Tensor.numpy, Tensor.__array__, Tensor.tolist):
            if function is not Tensor.tolist and is_on_card(arguments[0]):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            card.read_back(arguments[0])
        if function is torch.histc and not arguments[0].is_floating_point():  # Only CUDA's takes integers.
            return function(arguments[0].float(), *arguments[1:], **keywords).to(arguments[0].dtype)
        device = None if function is torch.device else keywords.get("device")
        near_card = any(map(is_on_card, tensors_in(arguments)))
        if _is_cuda(device):
            keywords["device"] = "cpu"
        if function in _FROM_PYTHON and (_is_cuda(device) or (near_card and device is None)):
            with card.outside():
                values = function(*arguments, **keywords)
            return values if is_on_card(values) else self._move(Tensor.cuda, values)
        side = "pinned" if keywords.pop("pin_memory", False) else device and ("card" if _is_cuda(device) else "host")
        with card.placing(side, near_card):
            return function(*arguments, **keywords)

    def _move(self, function, tensor, *arguments, **keywords):
        copy, dtype, non_blocking = keywords.pop("copy", False), None, keywords.get("non_blocking", False)
        device = CUDA if function is Tensor.cuda else torch.device("cpu")
        if function is Tensor.to:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **keywords)
            device = CUDA if arguments and isinstance(arguments[0], Tensor) and is_on_card(arguments[0]) else device
        if device is None or device.type == "meta" or _is_cuda(device) == is_on_card(tensor):
            return tensor.to(None if _is_cuda(device) else device, dtype, copy=copy)
        with self.card.placing("card" if _is_cuda(device) else "host", False):
            moved = torch.empty_like(tensor, dtype=dtype)
        return moved.copy_(tensor, non_blocking=non_blocking)


def _zeroed(index):
    return index if index is None else torch.zeros_like(index)


class Launching(TorchDispatchMode):
    """Turns each of torch's operators on the card into a launch."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        card, keywords, name = self.card, keywords or {}, operator.overloadpacket.__name__
        if torch.is_inference_mode_enabled():  # There, an operator that may either copy or view arrives whole.
            with self:
                if (result := operator.decompose(*arguments, **keywords)) is not NotImplemented:
                    return result
        if operator.is_view or name in ("set_", "_unsafe_view"):
            return operator(*arguments, **keywords)
        inputs = tensors_in(arguments, keywords)
        has_card = any(map(is_on_card, inputs))
        side = card.side or ("card" if has_card or (card.near_card and not inputs) else "host")
        if "empty" in name or (side != "card" and not has_card):
            for tensor in () if "empty" in name else inputs:
                card.read_back(tensor)
            return self._place(operator(*arguments, **keywords), side, poison="empty" in name)

        waits = self._check(operator, name, inputs, arguments, keywords)
        written = _written(operator, arguments, keywords)
        if card.capture is None:
            result = self._place(operator(*arguments, **keywords), "host" if written else side)
            self._note(operator, arguments, keywords, result)
        else:
            # The operator runs only to give its result's shape, and a capture has not yet computed its indices.
            sample = (arguments[0], [*map(_zeroed, arguments[1])]) if name == "index" else arguments
            result = written[0] if written else self._place(operator(*sample, **keywords), side, poison=True)
            card.capture.record(self._replay, operator, arguments, keywords, result)
        if waits:
            card.stream.synchronize()
        return result

    def _check(self, operator, name, inputs, arguments, keywords):
        """Refuses what CUDA refuses, and says whether the host must wait for the operator."""
        on_host = [tensor for tensor in inputs if not is_on_card(tensor) and (tensor.dim() or name == "copy_")]
        if on_host and name not in ("copy_", *_TAKE_HOST_INDICES) and not name.endswith("_like"):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in inputs):
            self.card.fail(f"{name} uses memory that has been freed")
        if torch.Tag.nondeterministic_seeded in operator.tags and self.card.generator_is_captured:
            raise RuntimeError("the generator expects a capture, and none is under way")
        is_async = name == "copy_" and (arguments[2:] == (True,) or keywords.get("non_blocking"))
        has_masks = any(tensor.dtype == torch.bool for tensor in inputs[1:])
        waits = (
            torch.Tag.data_dependent_output in operator.tags
            or (has_masks if name in _TAKE_HOST_INDICES else torch.Tag.dynamic_output_shape in operator.tags)
            # torch has a grouped kernel only for bfloat16 on an H100 or a B200. Elsewhere it reads the offsets back.
            or (name == "_grouped_mm" and (inputs[0].dtype, torch.cuda.get_device_capability()[0]) not in _GROUPED)
            or any(not (is_async and block_of(tensor)) for tensor in on_host)
        )
        if waits:
            self.card.refuse_in_capture(f"{name}, which waits for the device")
            self.card.waits += 1
        return waits

    def _place(self, result, side, poison=False):
        for tensor in tensors_in(result) if side != "host" else ():
            if block_of(tensor) is None and tensor.layout == torch.strided:
                self.card.allocate(tensor.untyped_storage(), side == "pinned")
                if poison and tensor.is_floating_point() and tensor.numel() < _LARGEST_POISONED:
                    tensor.fill_(torch.nan)
        return result

    def _replay(self, operator, arguments, keywords, recorded):
        result = operator(*arguments, **keywords)
        if not _written(operator, arguments, keywords):
            for buffer, value in zip(tensors_in(recorded), tensors_in(result), strict=True):
                buffer.copy_(value)
        self._note(operator, arguments, keywords, recorded)

    def _note(self, operator, arguments, keywords, result):
        name, written = operator.overloadpacket.__name__, _written(operator, arguments, keywords) or tensors_in(result)
        self.card.stream.tick()
        for tensor in {id(each): each for each in tensors_in(arguments, keywords, written)}.values():
            place = span(tensor)
            if name in ("index_select", "index_copy_") and tensor is arguments[0] and arguments[1] == 0:
                rows, size = arguments[2].long().numpy()[:, None], tensor.element_size()
                place = place[0] + size * (rows * tensor.stride(0) + np.arange(tensor.shape[1:].numel())).ravel()
            self.card.use(name, tensor, place, writes=any(tensor is each for each in written))


def _written(operator, arguments, keywords):
    values = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False)) | keywords
    return tensors_in([values.get(each.name) for each in operator._schema.arguments if each.is_write])
