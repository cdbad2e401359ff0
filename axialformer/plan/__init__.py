"""What a call works out before any layer runs."""
