"""Rules about predictions that score less than they deserve."""

from detsan.findings.rules.rule import Rule

RULES = (
    Rule(
        "prediction-format",
        "warning",
        summary="Predictions fit the ground truth only when they are read in another box format.",
        why=(
            "Four numbers may be two corners, a corner and a size, or a center and a size. An "
            "evaluator cannot tell which, so it scores the wrong boxes and raises nothing."
        ),
        help="Convert the boxes before scoring them, with torchvision.ops.box_convert.",
        example='results.append({"bbox": [x1, y1, x2, y2], ...})  # COCO expects x, y, w, h',
    ),
    Rule(
        "prediction-scale",
        "warning",
        summary="Predictions fit only after rescaling, swapping axes or undoing padding.",
        why=(
            "A model predicts in the pixels of its resized and padded input, or in 0..1. The "
            "ground truth is usually in the pixels of the original image."
        ),
        help="Map the predicted boxes back to the original image before scoring them.",
        example='boxes = model(resize(image, 640))["boxes"]  # scored against the full-size boxes',
    ),
    Rule(
        "prediction-labels",
        "warning",
        summary="Well-placed predictions carry shifted or permuted class ids.",
        why=(
            "A model numbers its classes without gaps, and a dataset's ids may begin at 1, have "
            "gaps or follow another order. A box with the wrong id counts as a false positive."
        ),
        help="Map each predicted label to the dataset's id before scoring it.",
        example='{"category_id": label}  # label counts from 0, and the categories from 1',
    ),
    Rule(
        "detections-capped",
        "warning",
        summary="Images hold more objects than the model returns or the metric counts.",
        why=(
            "Most models return 100 or 300 detections at most, and COCO's metric counts 100 per "
            "image and class. Every further object is missed, however good the model is."
        ),
        help="Raise the limit above the number of objects in your most crowded images.",
        example="maskrcnn_resnet50_fpn()  # 100 detections, for images with 400 nuclei",
    ),
    Rule(
        "evaluation-incomplete",
        "warning",
        summary="Predictions cover only a part of the images that are scored.",
        why=(
            "Every object in an image with no predictions counts as missed. So with the results "
            "of one rank out of four, AP is a quarter of the true figure."
        ),
        help=(
            "Gather the predictions of all ranks before scoring them. To score a subset on "
            "purpose, set COCOeval's params.imgIds to it."
        ),
        example="if rank == 0:\n    score(all_annotations, own_results)",
    ),
    Rule(
        "ap-near-zero",
        "note",
        summary="AP is near 0, and no other rule explains it.",
        why=(
            "The model may only need more training. The finding says where the AP is lost, and "
            "which common causes were tried."
        ),
        help="Train on ten images and evaluate on the same ten: AP should come close to 1.",
    ),
)
