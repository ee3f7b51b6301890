"""Writing results, without harm to what a folder already holds."""
