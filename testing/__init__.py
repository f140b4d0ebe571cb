"""What the tests, the benchmarks and the tools share: tiny models, reference values, and servers on loopback."""
