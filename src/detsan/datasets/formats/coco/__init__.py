"""COCO: one JSON file per split, with boxes, polygons, RLE masks and crowds."""
