"""`save` and `load`: checkpoint folders and safetensors files."""
