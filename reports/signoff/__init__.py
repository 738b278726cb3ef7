"""One verdict over a baseline and a candidate run, and the bundle that lets anyone check it."""
