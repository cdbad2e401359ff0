"""Reconstruct soccer broadcast tracking with STT and Event2Tracking (Hughes et al., 2025)."""
