"""Private. Flax backbones, heads and pretrained weights."""
