"""Parts of benchmarks that are not benchmarks themselves. They import no benchmark."""
