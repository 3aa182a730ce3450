"""A language model as one GGUF file, which llama.cpp runs."""
