"""Real fleets on loopback ports, seeded models and fault injection, for the benchmarks and the tests."""
