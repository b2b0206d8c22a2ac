"""What is recorded of a step, so that a fault can be traced: calls, stacks and tensors."""
