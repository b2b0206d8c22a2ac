"""Faster R-CNN and Mask R-CNN: an RPN proposes regions, and RoI heads classify and refine them."""
