"""Image classification with class activation maps and a reject option."""
