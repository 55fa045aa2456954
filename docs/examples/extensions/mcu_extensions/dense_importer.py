"""An importer: a JSON file of dense layers, as [{"weights": [[...]], "bias": [...]}, ...]."""

import json
from pathlib import Path

import mcu_core as mcu


class DenseImporter(mcu.Importer):
    name = "dense-json"
    description = "Dense layers with ReLUs between them, from a .dense.json file"

    def accepts(self, source):
        return isinstance(source, Path) and source.name.endswith(".dense.json")

    def load(self, source, request):
        import torch

        from mcu_core.frontend import prepare

        modules = []
        try:
            for layer in json.loads(source.read_bytes()):
                weights, bias = (torch.tensor(layer[key]).float() for key in ("weights", "bias"))
                linear = torch.nn.Linear(weights.shape[1], weights.shape[0])
                linear.load_state_dict({"weight": weights, "bias": bias})
                modules += [linear, torch.nn.ReLU()]
            example = torch.zeros(1, modules[0].in_features)
        except (ValueError, LookupError, TypeError, RuntimeError) as error:
            raise mcu.ModelError(f"{source} is damaged ({error}). Save it again.") from None
        # `prepare` turns a module into the float graph. An importer may also build an ir.Graph.
        return prepare(torch.nn.Sequential(*modules[:-1]), request.examples or (example,))


@mcu.hookimpl
def mcu_importers():
    return [DenseImporter()]
