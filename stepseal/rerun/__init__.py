"""Running a session again: re-runs, forks, differences and what-if."""
