"""Random regions, held against eager."""
