"""From a captured PyTorch graph to regions in the IR, and back."""
