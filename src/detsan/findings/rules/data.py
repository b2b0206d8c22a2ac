"""Rules about what the loader hands to the model, over a whole pass."""

from detsan.findings.rules.rule import Rule

RULES = (
    Rule(
        "preprocessing-mismatch",
        "warning",
        summary=(
            "Evaluation images differ from the training images in channel order, normalization, "
            "scale or aspect ratio."
        ),
        why=(
            "A model knows only the kind of input that it was trained on. With another kind it "
            "raises nothing, and finds fewer objects or none."
        ),
        help="Prepare images with the same code in training, validation and prediction.",
        example="image = cv2.imread(path)  # BGR, for a model that was trained on PIL's RGB",
    ),
    Rule(
        "no-objects",
        "warning",
        summary="Not one object reaches the model in a whole epoch.",
        why=(
            "The model learns that everything is background. Its loss falls towards 0, and it "
            "detects nothing."
        ),
        help=(
            "Print one sample's boxes. Look for a wrong label path, class names that differ from "
            "those in the annotations, or a filter that removes every box."
        ),
        example='if name in ("Car", "Person"):  # the annotations say "car" and "person"',
    ),
    Rule(
        "annotations-mutated",
        "warning",
        summary="The dataset's stored boxes change each time that their sample is loaded.",
        why=(
            "Each epoch transforms the boxes that the previous one left, so they drift away from "
            "their objects."
        ),
        help="Copy the stored annotations before transforming them, with copy.deepcopy.",
        example="boxes = self.boxes[index]\nboxes *= scale  # this changes self.boxes too",
    ),
    Rule(
        "samples-dropped",
        "warning",
        summary="A large share of the samples never reaches the model.",
        why="The model is trained or scored on a part of the data, and nothing says so.",
        help="Log each sample that is skipped, with the reason, and fix the commonest reason.",
        example="except Exception:\n    return None  # and collate_fn leaves out each None",
    ),
    Rule(
        "loader-slow",
        "note",
        summary="Most of the training time is spent waiting for batches.",
        why="The model is idle while it waits, so a faster loader would shorten the run.",
        help="Give the DataLoader more workers, or make __getitem__ faster.",
        example="DataLoader(dataset, batch_size=16)  # num_workers is 0",
    ),
)
