"""The safetensors container, and checkpoints."""
