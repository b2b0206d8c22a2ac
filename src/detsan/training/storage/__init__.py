"""The files of a run: its folder, its checkpoints, and the weights that it can start from."""
