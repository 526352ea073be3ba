"""The model file: its format, its bit packing, and safe writing."""
