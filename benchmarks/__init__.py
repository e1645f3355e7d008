"""What `make bench` measures. Each topic's module opens with its method."""
