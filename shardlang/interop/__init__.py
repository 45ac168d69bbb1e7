"""Interop: checkpoints, safetensors and DTensor."""
