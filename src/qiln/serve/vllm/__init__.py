"""The routes that vLLM adds to OpenAI's: adapters and tokens."""
