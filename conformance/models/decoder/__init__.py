"""A small decoder made of the ops of a backend."""
