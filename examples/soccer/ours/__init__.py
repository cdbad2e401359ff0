"""The smoother that our model corrects. That model's inputs are in `../features.py`."""
