"""Turns a safetensors model into a GGUF, with the converter of the shipped llama.cpp."""
