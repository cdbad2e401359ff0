"""The paper's inputs, its baselines and its Table 1. Its two main models are in `../models.py`."""
