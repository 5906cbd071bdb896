"""The mathematics of a region: nodes over named axes, and their meaning."""
