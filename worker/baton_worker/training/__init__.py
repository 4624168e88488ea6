"""Trains a safetensors model that is cut into slices: a LoRA adapter, or all of its weights."""
