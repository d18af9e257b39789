"""All of Ollama's routes."""

from qiln.serve.ollama.embedding import embedding_routes
from qiln.serve.ollama.generation import generation_routes
from qiln.serve.ollama.models import model_routes
from qiln.serve.ollama.pulling import pull_routes

OLLAMA_ROUTES = (generation_routes, embedding_routes, model_routes, pull_routes)
