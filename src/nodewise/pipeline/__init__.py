"""Only what the first release's Snakefile imports."""
