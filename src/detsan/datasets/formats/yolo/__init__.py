"""YOLO and Darknet: one text file per image, with one box or polygon per line."""
