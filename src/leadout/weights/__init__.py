"""Weight buffers, and the loaders that read models into them."""
