"""Speed, as ratios between servers measured in one run. docs/measurements.md has the figures."""
