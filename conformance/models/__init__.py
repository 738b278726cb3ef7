"""`--model`: from a config.json to cases and an answer. Nothing here imports torch."""
