"""Built-in servers for the kinds of Hugging Face model that `transformers serve` does not run. Each is a process."""
