"""Rules about class labels."""

from detsan.findings.rules.rule import Rule

RULES = (
    Rule(
        "label-out-of-range",
        "error",
        summary="A label is not one of the classes.",
        why=(
            "The loss looks the label up in the model's class scores. On a GPU that is a "
            '"device-side assert", reported at a later line, and only on steps that happen to '
            "sample this box."
        ),
        help=(
            "Map category ids to consecutive labels. In torchvision's R-CNNs and SSD, "
            "num_classes counts the background too, so it is the highest label plus one."
        ),
        example="fasterrcnn_resnet50_fpn(num_classes=3)  # with labels 1, 2 and 3",
        drops_data=True,
    ),
    Rule(
        "label-is-background",
        "warning",
        summary="An object has label 0, where 0 means background.",
        why="The model learns that these objects are background, and will never report them.",
        help="Number the classes from 1, and give the model one more class for the background.",
        example="labels = torch.zeros(len(boxes), dtype=torch.int64)  # for Faster R-CNN",
        drops_data=True,
    ),
    Rule(
        "class-name-variant",
        "warning",
        summary="Class names differ only by case, spaces or a typo.",
        why=(
            "One class is split in two, and the model is penalised whenever it predicts the "
            "other name."
        ),
        help="Spell the class one way in every file.",
        example="<name>barrel</name>  <name>Barrel</name>",
    ),
    Rule(
        "class-missing-from-split",
        "warning",
        summary="A class is in validation but not in training, or the reverse.",
        why=(
            "A class that is never trained scores zero and lowers the mean AP. One that is "
            "never validated is not measured at all."
        ),
        help="Split again so that each class is in both splits, or drop the class.",
        example="train: crate, barrel\nval:   crate, barrel, pallet",
    ),
)
