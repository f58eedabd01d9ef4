"""Operating system interfaces: processes, ports, host memory, temporary files and signals."""
