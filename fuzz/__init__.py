"""Coverage-guided fuzzing of the parsers that stepseal has of its own. See `python -m fuzz --help`."""
