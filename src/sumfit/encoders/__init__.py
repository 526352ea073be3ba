"""The kinds of input, and the frozen encoders that embed texts and images."""
