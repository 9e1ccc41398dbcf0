"""The benchmarks behind `perf/compare`, `perf/floor` and `perf/steady`."""
