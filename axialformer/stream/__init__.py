"""What a stream remembers between steps."""
