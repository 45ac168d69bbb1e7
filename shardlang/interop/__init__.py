"""Other libraries' objects: DTensors, and Hugging Face configurations."""
