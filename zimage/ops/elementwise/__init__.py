"""Functions of one or two tensors, which share one kernel."""
