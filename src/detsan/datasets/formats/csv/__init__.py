"""Reads tables with a row per box: Roboflow's and TensorFlow's CSV, and RetinaNet's."""
