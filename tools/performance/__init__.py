"""The benchmarks' figures, and the code behind tools/measure-performance."""
