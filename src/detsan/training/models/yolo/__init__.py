"""YOLOv3: a grid of anchors at each scale, each of which predicts one box."""
