"""Pictures of the pitch, and the paper's figures."""
