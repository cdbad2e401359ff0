"""Worked examples. They use only the public names of axialformer."""
