"""Pascal VOC: one XML file per image, and split lists in ImageSets."""
