"""Runs inside the engine's own processes. Only this folder and the plugins import torch."""
