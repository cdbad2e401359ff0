"""Cameras, touches and variations, for matches that lack them."""
