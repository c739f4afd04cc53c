"""The benchmark behind `moesaic bench`. docs/benchmarks.md gives the method."""
