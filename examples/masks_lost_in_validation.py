"""Validation drops one image's last mask and keeps its box, and then asks for the losses."""

import torch
from common import Cells, batches, detector, is_fixed, train


class FilteredCells(Cells):
    def target(self, id_map, index):
        target = super().target(id_map, index)
        keep = torch.tensor([True, True, index != 3])
        filtered = target if is_fixed() else ["masks"]
        return target | {name: target[name][keep] for name in filtered}


model = detector()
train(model, batches(Cells()))
with torch.no_grad():
    for images, targets in batches(FilteredCells()):
        model(images, targets)
