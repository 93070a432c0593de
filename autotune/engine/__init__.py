"""All that knows vLLM: flags by version, log facts, causes, servers and hooks."""
