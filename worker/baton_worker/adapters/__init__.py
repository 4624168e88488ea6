"""LoRA adapters in peft's format: read, checked against a model, served and merged."""
