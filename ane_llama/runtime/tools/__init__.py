"""Tool calls: a request's tools, the grammar that holds a call to them, and reading it back."""
