"""From tables to periods, and back."""
