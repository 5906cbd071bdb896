"""Decides what is saved, what each sweep computes, and the size of its tiles."""
