"""Rules about training loops that run without an error, and learn badly."""

from detsan.findings.rules.rule import Rule

RULES = (
    Rule(
        "weights-not-loaded",
        "warning",
        summary="A load misses most of a model, or leaves a part random that then predicts.",
        why=(
            "With strict=False, or after filtering the keys, a load skips whatever does not match. "
            "Those layers keep their initial values. A new head that is then trained is no fault."
        ),
        help=(
            "Check that the checkpoint belongs to this model. Load with strict=True to see the "
            "keys that differ."
        ),
        example='model.load_state_dict(saved_from_ddp, strict=False)  # keys start with "module."',
    ),
    Rule(
        "resume-incomplete",
        "warning",
        summary="A resumed run does not restore its optimizer, scheduler or averaged weights.",
        why=(
            "Momentum starts from zero, the learning rate schedule starts again, or the average "
            "forgets its history, so accuracy drops after the restart. Fine-tuning, which counts "
            "its epochs from the start, is no fault."
        ),
        help="Call load_state_dict on the optimizer, the scheduler and the averaged model too.",
        example=(
            'model.load_state_dict(checkpoint["model"])  # and nothing else\n'
            'for epoch in range(checkpoint["epoch"], epochs): ...'
        ),
    ),
    Rule(
        "parameter-not-optimized",
        "warning",
        summary="A parameter gets gradients at step after step, and no optimizer holds it.",
        why=(
            "It never changes, while the rest of the model learns around it and the loss still "
            "falls. A part that may be frozen on purpose, such as a backbone, is a note."
        ),
        help="Build the optimizer from model.parameters(), after the last change to the model.",
        example=(
            "optimizer = SGD(model.parameters(), lr=0.01)\n"
            "model.roi_heads.box_predictor = FastRCNNPredictor(1024, 3)"
        ),
    ),
    Rule(
        "gradients-not-cleared",
        "warning",
        summary="Gradients survive the optimizer step, again and again.",
        why=(
            "backward() adds to .grad, so each step follows the sum of all earlier gradients. "
            "Accumulating gradients between two steps is no fault."
        ),
        help="Call optimizer.zero_grad() after each optimizer.step().",
        example="loss.backward()\noptimizer.step()  # and no zero_grad() in the loop",
    ),
    Rule(
        "optimizer-not-stepped",
        "warning",
        summary="Whole epochs of backward passes change no weight.",
        why="backward() only computes gradients. Without an optimizer step, nothing is learned.",
        help=(
            "Call optimizer.step(), or scaler.step(optimizer), after backward(). If you "
            "accumulate gradients, check that the condition for stepping is ever true."
        ),
        example="optimizer.zero_grad()\nloss.backward()  # and no optimizer.step() in the loop",
    ),
    Rule(
        "learning-rate-stalled",
        "warning",
        summary="The learning rate falls to almost nothing early in the run, or never rises.",
        why=(
            "The remaining steps hardly change the weights, so the flat loss looks like "
            "convergence. A run that ends deep in its warm-up is a note."
        ),
        help="Step the scheduler in the unit that its settings use: epochs or steps.",
        example="scheduler = StepLR(optimizer, step_size=3)  # and stepped after every batch",
    ),
    Rule(
        "train-mode-in-evaluation",
        "warning",
        summary="Batch norm learns from, or dropout acts on, validation or prediction images.",
        why=(
            "torch.no_grad() does not change the mode. Batch norm then mixes these images into "
            "the statistics that are saved with the model, and predictions depend on the other "
            "images of the batch and on chance."
        ),
        help="Call model.eval() before evaluating, and model.train() afterwards.",
        example="with torch.no_grad():  # and no model.eval()\n    outputs = model(images)",
    ),
    Rule(
        "graph-retained",
        "warning",
        summary="Autograd graphs pile up from batch to batch.",
        why=(
            "A tensor that requires gradients keeps the whole graph behind it alive. Memory then "
            "grows with every batch, until the run is killed or runs out of it."
        ),
        help="Add up or store loss.item() or loss.detach(), and not the loss itself.",
        example="running_loss += loss",
    ),
)
