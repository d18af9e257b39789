"""OpenAI's routes for speech to text."""
