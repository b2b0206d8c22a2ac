"""A detsan plugin: one rule, the check that reports it, and an adapter."""

import detsan

NEGATIVE_LOSS = detsan.Rule(
    "loss-negative",
    "warning",
    summary="The loss is below zero.",
    why="A sum of distances and cross entropies is never negative, so a term has the wrong sign.",
    help="Look for an IoU that is used as a loss, in place of 1 - IoU.",
)


class NegativeLossCheck(detsan.Check):
    def after_backward(self, backward):
        if backward.loss is not None:
            self.read([backward.loss], self.check_sign)

    def check_sign(self, values):
        if (loss := values[0].item()) < 0:
            self.report(detsan.Finding("loss-negative", f"the loss is {loss:.3g}"))


class SceneAdapter(detsan.Adapter):
    """For batches that hold a list of our own Scene objects."""

    def parse(self, part):
        if isinstance(part, list) and part and all(hasattr(s, "rectangles") for s in part):
            targets = [{"boxes": scene.rectangles, "labels": scene.kinds} for scene in part]
            return detsan.DetectionBatch(targets=targets).declare("xywh", num_classes=5)
        return None
