"""Code that benchmarks share, and programs that they start. It imports no benchmark or peer."""
