"""OpenAI's HTTP interface over one model."""
