def mark_step(device_str="", sync=False):
    """The stand-in computes at once, so no graph is pending."""
