"""Compares the teacher, as slimgate has rebuilt it and would serve it, with what its own library gives."""
