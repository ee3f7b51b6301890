"""Teach a segmenter new structures over time, without keeping old scans and without forgetting."""
