"""The first layers of pretrained networks, for losses that compare their feature maps.

Each has `feature_maps(images)`, the `channels` of those maps, and `least_side(cells)`.
"""
