"""Thin adapters between each engine and `shadow_core`. No name in here is public."""
