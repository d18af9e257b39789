"""Files of prompts and of results, and resuming a run."""
