"""The reference backend: transformers' own layers in float32, over safetensors weights."""
