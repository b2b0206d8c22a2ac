"""Every cell has a box, but all of an image's cells share one mask."""

from common import Cells, batches, detector, is_fixed, train


class MergedCells(Cells):
    def target(self, id_map, index):
        target = super().target(id_map, index)
        if not is_fixed():
            target["masks"] = (id_map > 0)[None].byte()
        return target


train(detector(), batches(MergedCells()))
