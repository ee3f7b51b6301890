"""One module for each kind of step: how it is fitted, and how it is loaded to predict."""
