"""Other libraries' objects: DTensors, Hugging Face configurations, and `torch.compile`'s graphs."""
