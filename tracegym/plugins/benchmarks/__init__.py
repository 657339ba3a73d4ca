"""The built-in benchmarks. The registry loads each by its name, and only when it is used."""
