"""From messages to a prompt, and from a reply to text and calls. It knows no protocol."""
