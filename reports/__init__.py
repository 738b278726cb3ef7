"""The result record and its views. Nothing here imports torch or `backends`, so a laptop can sign off."""
