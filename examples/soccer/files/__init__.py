"""From tables and providers' files to periods, and back."""
