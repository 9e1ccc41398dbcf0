"""The benchmarks behind the scripts in `perf/`, which docs/benchmarks.md describes."""
