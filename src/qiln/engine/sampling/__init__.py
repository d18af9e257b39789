"""From logits to a token: settings, samplers and grammars."""
