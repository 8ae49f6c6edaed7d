"""The Keras layers and the lookup functions."""
