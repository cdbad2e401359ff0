"""Count what operators make, instead of timing them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Watch(TorchDispatchMode):
    """Records the size of every new tensor, views and in-place results aside."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not any(each.alias_info for each in operator._schema.returns) and "unsafe_view" not in str(
            operator
        ):
            name = operator.overloadpacket.__name__
            self.shapes += [
                (name, each.shape) for each in tree_leaves(result) if isinstance(each, torch.Tensor)
            ]
        return result

    @property
    def sizes(self):
        return [(name, shape.numel()) for name, shape in self.shapes]

    @property
    def largest(self):
        return max(size for _, size in self.sizes)

    @property
    def elements(self):
        return sum(size for _, size in self.sizes)


def saved_bytes(function):
    """The bytes that autograd keeps for backward, counting each storage once."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function()
    return sum(storage.nbytes() for storage in storages.values())
