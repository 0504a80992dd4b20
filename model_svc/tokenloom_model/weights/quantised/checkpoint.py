"""Reads a checkpoint in which some modules are quantised. The others stay floats."""

import logging
from collections import defaultdict
from dataclasses import astuple
from pathlib import Path
from typing import Any

from tokenloom.runtime.errors import FatalError
from tokenloom_model.backends.ops import Ops
from tokenloom_model.backends.quantised import Matrix
from tokenloom_model.weights.base import LinearSpec, OnRead, Projection, Stored
from tokenloom_model.weights.checkpoint import CheckpointWeights
from tokenloom_model.weights.quantised.module import Module
from tokenloom_model.weights.quantised.scheme import Scheme, SchemeOf
from tokenloom_model.weights.safetensors_files import StoredTensor

_log = logging.getLogger(__name__)

# For kernels that round activations or the KV cache by the checkpoint's rule. Ours do not.
_PASSED_OVER = {
    *("input_global_scale", "input_scale_ub", "activation_scale", "kv_scale", "prob_scale"),
    *(f"{of}_scale" for of in ("input", "output", "q", "k", "v")),
    *(f"{of}_zero_point" for of in ("input", "output", "q", "k", "v")),
}


class QuantisedWeights(CheckpointWeights):
    """In `_unread`, a quantised module's codes stand for its `.weight`."""

    def __init__(self, folder: Path, ops: Ops[Any, Any], on_read: OnRead, scheme_of: SchemeOf):
        super().__init__(folder, ops, on_read)
        self._modules: dict[StoredTensor, tuple[Module, Scheme]] = {}
        owned: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for name, stored in list(self._unread.items()):
            owner, _, part = name.rpartition(".")
            if part in _PASSED_OVER:
                del self._unread[name]
            elif part != "bias":
                owned[owner][part] = stored
        modules = [Module(*each) for each in owned.items() if Module.is_quantised(each[1])]
        for module in modules:
            for part in module.unread:
                del self._unread[f"{module.name}.{part}"]
        self.values, self.stored_bytes = self._size_of_unread()
        for module in modules:
            scheme = scheme_of(module)
            self._modules[module.codes] = module, scheme
            self._unread[f"{module.name}.weight"] = module.codes
            self.values += (values := module.values(scheme.bits))
            self.stored_bytes += scheme.held_bytes(values)
        if widened := [scheme for _, scheme in self._modules.values() if scheme.widened]:
            kinds = sorted({f"{scheme.name} in groups of {scheme.group}" for scheme in widened})
            _log.warning(
                "%d matrices are widened to floats, since there is no kernel for %s",
                *(len(widened), " or ".join(kinds)),
            )

    def _matrix(self, spec: LinearSpec, part: Projection) -> Matrix:
        name = f"{part.name}.weight"
        if name not in self._unread or self._unread[name] not in self._modules:
            return super()._matrix(spec, part)
        module, scheme = self._modules[self._unread.pop(name)]
        # GPTQ and AWQ pack a Conv1D as they do a Linear. A square one would hide any other layout.
        if spec.stored is not Stored.ROWS and "qweight" not in module:
            raise FatalError(f"{module.key} is a Conv1D, and {scheme.name} is only for a Linear")
        matrix = scheme.read(module, part.outputs, spec.inputs)
        # `finish` refuses what the scheme had no use for.
        self._unread |= {f"{module.name}.{part}": stored for part, stored in module.unread.items()}
        # AutoGPTQ gives every layer a bias, which is zeros if it had none.
        bias = f"{part.name}.bias"
        if not part.bias and bias in self._unread and self._take(bias, part.outputs).any():
            raise module.fault("bias", "is not zeros, and config.json gives this layer no bias")
        module.digest.update(repr((scheme.name, *astuple(scheme))).encode())
        self._note_read(name, module.digest.hexdigest(), module.values(scheme.bits))
        return matrix
