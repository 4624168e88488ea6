"""The fast backend: GGUF models, computed by llama.cpp."""
