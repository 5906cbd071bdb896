"""The tile IR: the loops and statements of one kernel, for any back end."""
