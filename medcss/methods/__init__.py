"""One small object a method: what trains, its loss, and what it remembers."""
