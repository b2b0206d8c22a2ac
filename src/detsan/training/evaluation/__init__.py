"""COCO average precision, and the COCO records that it is computed from."""
