"""The model file: its format, and the places where its bytes are kept."""
